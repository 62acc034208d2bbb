"""The math reward, with its real workers."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import run, still_running, succeeded, wait_for

from rl_train_slime.errors import UserError
from rl_train_slime.rewards import Answer, GraderFault, check_ready
from rl_train_slime.rewards.answers.maths.reward import Math
from rl_train_slime.sandbox import Limits

TOWER = "9^{9^{9^9}}"
GRADES_FOR_EVER = f"""
from rl_train_slime.rewards import Answer, Grader
from rl_train_slime.sandbox import Limits
grader = Grader("math", Limits(cpu_seconds=600))
print(grader.grade([Answer("", r"\\boxed{{0.75}}", "3/4")])[0].status, flush=True)
grader.grade([Answer("", r"\\boxed{{{TOWER}}}", r"\\pi")])
"""
COMPILES = """
import sys, sympy
from rl_train_slime.rewards.answers.maths.worker import refuse_to_compile
x = sympy.Symbol("x")
attempts = [lambda: sympy.sympify("len('ab')"), lambda: sympy.lambdify(x, x + 1, "math")(1), lambda: sympy.S("2.5")]
print(*(attempt() for attempt in attempts[:2]))
sys.addaudithook(refuse_to_compile)
for attempt in attempts:
    try:
        print(float(attempt()))
    except ValueError:
        print("refused")
"""


@pytest.fixture(scope="module")
def shared_reward():
    yield (reward := Math(Limits()))
    reward.close()


@pytest.fixture
def make_reward():
    made = []
    yield lambda **limits: made.append(Math(Limits(**limits))) or made[-1]
    for reward in made:
        reward.close()


def scored(reward, boxed, label):
    verdict = reward.score(Answer("", f"So it is \\boxed{{{boxed}}}.", label))
    return verdict.reward, verdict.status


def workers_of(pid=None):
    children = still_running(psutil.Process(pid).children())
    return {child for child in children if "maths.worker" in " ".join(child.cmdline())}


@pytest.mark.parametrize(
    ("label", "boxed"),
    [
        (r"\frac{3}{4}", "0.75"),
        (r"\frac13", "0.333333"),
        (r"2\sqrt{2}", r"\sqrt{8}"),
        ("025", "25"),
        ("1000", r"1\,000"),
        ("5", "x = 5"),
        ("5", "2 + 3 = 5"),
        ("5", r"5\,\text{cm}^2."),
        (r"90^\circ", "90"),
        (r"10\%", "0.1"),
        ("90", "90\u00b0"),
        ("5", r"5\,\mathrm{m/s^2}"),
        ("6-5i", r"6-5\mathrm{i}"),
        ("2.5", r"2\frac{1}{2}"),
        ("-0.5", r"-\dfrac12"),
        ("3000", r"3 \times 10^{3}"),
        ("32348", r"\$32,\!348"),
        ("7", r"\mathbf{7}"),
        (r"12\pi", r"4(3)\pi"),
        (r"\sin\pi", "0"),
        ("1, 2", r"2 \text{ and } 1"),
        ("x^2+2x+1", "(x+1)^2"),
        ("y = 2x + 3", "y - 3 = 2x"),
        (r"\text{(C)}", "C"),
        ("east", r"\displaystyle \text{east}"),
        (r"Thus $\boxed{2+3i}$.", "3i + 2"),
        ("2 ? 3", "2?3"),
    ],
)
def test_equal_answers_pass(shared_reward, label, boxed):
    assert scored(shared_reward, boxed, label) == (1, "passed")


@pytest.mark.parametrize(
    ("label", "boxed"),
    [
        ("5", "5, 6"),
        ("5", r"\pm 5"),
        ("5", r"5 \text{ or 6}"),
        ("5", r"5 \text{ or more}"),
        ("5", r"5 \text{ million}"),
        ("5", "final answer is $5$. I hope, or $6$"),
        ("5", "$6$ ?? $5$"),
        ("5", "3 = 5"),
        ("5", "x = 3 = 5"),
        ("11", "5 6"),
        ("5", "2 + 3"),
        ("0", r"\sin\pi"),
        ("10", r"\binom{5}{2}"),
        ("7", "4(3)"),
        ("(7, 1)", "(4(3), 1)"),
        ("5", r"3\% = 5"),
        ("5", r"5\text{ trillion}"),
        ("5", r"5\text{ and a half}"),
        ("2", r"2\mathrm{x}"),
        ("N = n", "x = x"),
        ("2", "2ab"),
        ("3", r"3\mathrm{i}"),
        ("10^{-7}", "0.0"),
        ("2^{-100}", "2^{-99}"),
        (r"\frac13", "0.33"),
        ("(1, 2)", "(2, 1)"),
        ("(1, 2]", "[1, 2]"),
        ("5", r"\frac{0}{0}"),
        ("5", "5\ud800\n\x00"),
        pytest.param("5", "5" + "+0" * 500, id="too long"),
    ],
)
def test_hedges_and_near_misses_fail(shared_reward, label, boxed):
    assert scored(shared_reward, boxed, label) == (0, "failed")


@pytest.mark.parametrize(
    ("response", "status"),
    [
        (r"\boxed{6}, no, \boxed{5}<|im_end|>", "passed"),
        (r"\boxed{5}, \boxed{6}", "failed"),
        (r"\boxed{5} or \boxed{6", "no_answer"),
        (r"<think>\boxed{5}</think>The final answer is $5$.", "no_answer"),
        (r"<think>\boxed{5}", "no_answer"),
        (r"\boxed{ }", "no_answer"),
    ],
)
def test_only_the_last_box_after_the_thinking_counts(shared_reward, response, status):
    assert shared_reward.score(Answer("", response, "5")).status == status


def test_threads_get_their_own_verdicts_from_workers_that_outlive_them(make_reward):
    reward, before = make_reward(), workers_of()
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda n: scored(reward, f"{n + 1}.0", str(n + n % 2))[0], range(60)))
    assert results == [0, 1] * 30
    started = workers_of() - before
    assert scored(reward, "4/2", "2") == (1, "passed")
    assert started and workers_of() - before == started
    reward.close()
    assert workers_of() == before


def test_cpu_time_and_memory_are_limited_and_the_next_answer_is_unharmed(make_reward):
    reward, before, descriptors = make_reward(cpu_seconds=0.5, memory_mb=256), workers_of(), psutil.Process().num_fds()
    assert scored(reward, TOWER, r"\pi") == (0, "timeout")
    assert workers_of() == before and psutil.Process().num_fds() <= descriptors
    assert scored(reward, "4/2", "2") == (1, "passed")
    [worker] = workers_of() - before
    assert 0 < worker.rlimit(psutil.RLIMIT_AS)[1] <= worker.memory_info().vms + (272 << 20)
    worker.suspend()
    threading.Timer(1, worker.resume).start()
    assert scored(reward, "6/2", "3") == (1, "passed")


def test_a_worker_that_is_killed_gives_no_verdict_and_closing_ends_a_busy_one(make_reward):
    reward, before = make_reward(cpu_seconds=600), workers_of()
    for end in (lambda worker: worker.kill(), lambda _: reward.close()):
        reward.check_ready()
        [worker] = workers_of() - before
        with ThreadPoolExecutor(1) as thread:
            verdict = thread.submit(scored, reward, TOWER, r"\pi")
            wait_until_busy(worker)
            end(worker)
            with pytest.raises(GraderFault, match="died: Killed"):
                verdict.result()
    assert workers_of() == before


def wait_until_busy(worker):
    idle = worker.cpu_times().user
    wait_for(lambda: worker.cpu_times().user > idle + 0.1)


def test_a_busy_worker_dies_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", GRADES_FOR_EVER], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "passed\n"
            [worker] = workers_of(parent.pid)
            wait_until_busy(worker)
        finally:
            parent.send_signal(signal.SIGKILL)
    wait_for(lambda: not still_running([worker]), 30)


def test_sympy_may_compile_nothing_but_numbers():
    assert succeeded(run(sys.executable, "-c", COMPILES)).stdout.split() == ["2", "2", "refused", "refused", "2.5"]


def test_a_broken_installation_is_named_before_a_launch(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('half installed')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"half installed.*has math-verify"):
        check_ready("math", Limits())


@pytest.mark.parametrize(
    ("question", "label", "boxed", "reward"),
    [
        (r"Simplify $\sqrt{242}.$", r"11\sqrt2", r"\sqrt{242}", 0),
        (r"Expand \[\left(x + 1\right)^2\]", "x^2+2x+1", "(x+1)^2", 0),
        (r"Which is larger, $\sqrt2$ or $1$?", r"\sqrt2", r"\sqrt{2}", 1),
        ("Halve $1$, or take $0.5$.", r"\frac12", "0.5", 1),
    ],
)
def test_copying_the_question_earns_nothing(shared_reward, question, label, boxed, reward):
    assert shared_reward.score(Answer(question, f"\\boxed{{{boxed}}}", label)).reward == reward
