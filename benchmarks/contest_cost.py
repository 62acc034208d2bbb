"""The CPU time of grading a short C++ answer on 20 cases, against a plain `g++ -O2` and 20 runs, interleaved.

Usage: python benchmarks/contest_cost.py [ROUNDS]
"""

import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from baselines import own_cpu_seconds

from rl_train_slime.rewards import Answer, Grader, Status
from rl_train_slime.rewards.contest.label import ContestLabel

CASES, TARGET = 20, 0.5
SOURCE = """#include <bits/stdc++.h>
using namespace std;
int main() {
    int n;
    cin >> n;
    vector<long long> a(n);
    for (auto &x : a) cin >> x;
    sort(a.begin(), a.end());
    long long waited = 0, total = 0;
    for (auto x : a) total += waited += x;
    cout << total << endl;
}
"""


def make_label() -> ContestLabel:
    numbers = random.Random(0)
    lists = [[numbers.randrange(1000) for _ in range(100)] for _ in range(CASES)]
    totals = [sum(value * (at + 1) for at, value in enumerate(sorted(each, reverse=True))) for each in lists]
    inputs = [f"{len(each)}\n{' '.join(map(str, each))}\n" for each in lists]
    return ContestLabel(inputs, [f"{total}\n" for total in totals], time_limit=2, memory_limit=256)


def plain(source: str, label: ContestLabel) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.cpp").write_text(source)
        subprocess.run(["g++", "-O2", "a.cpp"], cwd=folder, check=True)
        for given, expected in zip(label.inputs, label.outputs, strict=True):
            assert subprocess.check_output([f"{folder}/a.out"], input=given, text=True) == expected


def graded(grader: Grader, source: str, label: ContestLabel) -> None:
    [verdict] = grader.grade([Answer("", f"```cpp\n{source}```", label.to_text())])
    assert verdict.status == Status.PASSED, verdict


def cpu_seconds(work: Callable[[], None]) -> float:
    """Return the CPU time that this process, its fork servers and all of their children spend on `work`."""

    def used() -> float:
        return own_cpu_seconds() + sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())

    before = used()
    work()
    return used() - before


def main(rounds: int) -> None:
    label, ours, theirs = make_label(), [], []
    with Grader("contest", workers=1) as grader:
        graded(grader, SOURCE, label)  # Starts the fork server, and precompiles the header if nothing has.
        for number in range(rounds):
            source = f"{SOURCE}// {number}\n"  # Or the verdict would come from the cache.
            theirs.append(cpu_seconds(partial(plain, source, label)))
            ours.append(cpu_seconds(partial(graded, grader, source, label)))
    ratio = median(ours) / median(theirs)
    print(f"g++ -O2 and {CASES} runs: {median(theirs):.2f} s. contest: {median(ours):.2f} s.")
    print(f"Ratio {ratio:.2f}, against a target of at most {TARGET}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
