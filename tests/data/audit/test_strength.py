import json
from pathlib import Path

import pytest
from support import read_jsonl, write_rows
from support.contests import needs_compiler

from rl_train_slime.data.audit.cheats import cheats_for
from rl_train_slime.data.audit.command import AuditOptions, audit_file
from rl_train_slime.data.audit.faults import WRONG_REWARD
from rl_train_slime.data.audit.mutants import cpp_mutants, python_mutants
from rl_train_slime.data.curriculum.command import write_curriculum
from rl_train_slime.data.curriculum.options import CurriculumOptions, Order
from rl_train_slime.data.label_cases import read_cases
from rl_train_slime.errors import UserError
from rl_train_slime.rewards.code.label_analysis import expectations_of
from rl_train_slime.rewards.contest.label import Checker, ContestLabel

CONSTANT, ARGUMENT, EXAMPLES = "constant_passes", "argument_passes", "examples_pass"
SAMPLES = "Sample Input 1\n2\nSample Output 1\n4\nSample Input 2\n5\nSample Output 2\n10\n"
SIGN = "def sign(x):\n    if x > 0:\n        return 1\n    return -1 if x < 0 else 0\n"
ANY_EVEN = "import sys\nprint(int(int(open(sys.argv[3]).read().strip() or 1) % 2 == 0))"
LENIENT = Checker("kattis", "python", {"i.py": "input()\nraise SystemExit(42)"})


def pytest_file(*lines):
    return "\n".join(f"def test_{number}():\n    {line}" for number, line in enumerate(lines))


def cases(inputs, outputs, **more):
    return json.dumps({"inputs": inputs, "outputs": outputs, **more})


def row(label, shown="", reference=""):
    return {"prompt": f"Write f, g, Is_Odd, sign or Box.size.\n{shown}", "label": label, "reference": reference}


def audited(rows, reward="kodcode", **options):
    rows = [each | {"prompt": f"{number}. {each['prompt']}", "id": number} for number, each in enumerate(rows)]
    options = AuditOptions(repeats=1, **options)
    report = audit_file(write_rows(Path("in.jsonl"), rows), Path("out.jsonl"), reward, options)
    return read_jsonl("out.jsonl"), report.text


PYTHON_ROWS = [
    (CONSTANT, row(pytest_file("assert f(1)", "assert f(3) is True"))),
    (CONSTANT, row(pytest_file("assert len(f(1)) == 0", "assert isinstance(f(2), list)"))),
    (CONSTANT, row(pytest_file("assert f(1) == 'odd'", "result = f(3); assert result == 'odd'"))),
    (CONSTANT, row(pytest_file("assert f(1, 2) == 3", "assert g(1, 2) == -7"))),
    (CONSTANT, row(pytest_file("assert Is_Odd(1) == True", "assert Is_Odd(3) == True"))),
    (CONSTANT, row(pytest_file("assert Box(2, 3).size() == 6", "assert Box(1, 6).size() == 6"))),
    (CONSTANT, row(pytest_file("import pytest; assert f(1) == pytest.approx(2.5)"))),
    (
        CONSTANT,
        row("import pytest\n@pytest.mark.parametrize('a, b', [(1, 2), (3, 4)])\ndef test(a, b): assert f(a, b)"),
    ),
    (ARGUMENT, row(pytest_file("assert f([1, 2]) == [1, 2]", "assert f([3]) == [3]"))),
    (ARGUMENT, row(pytest_file("assert f(1, b=2) == 2", "assert f(3, b=9) == 9"))),
    (ARGUMENT, row(pytest_file("assert sorted(f([2, 1])) == [1, 2]", "assert sorted(f([5, 4])) == [4, 5]"))),
    (EXAMPLES, row(pytest_file("assert f(2) == 4", "assert f(5) == 10"), ">>> f(2)\n4\n>>> f(5)\n10")),
    ("", row(pytest_file("assert f(2) == 4", "assert f(5) == 10"), ">>> f(2)\n4")),
    (EXAMPLES, row(pytest_file("assert f('') == {}", "assert f('a') == {'a': 1}"), 'f("") is {}, f("a") is {"a": 1}')),
    (EXAMPLES, row(pytest_file("assert f('!?') == '?!'", "assert f('a') == ''"), '>>> f("!?")\n"?!"\n>>> f("a")\n""')),
    ("", row(pytest_file("assert f(' ') == 7", "assert f('a') == 8"), ">>> f('')\n7\n>>> f('a')\n8")),
    ("", row(pytest_file("assert f(2) == 'a'", "assert f(5) == ''"), '"""\n>>> f(2)\n"a"\n>>> f(5)\n"""')),
    ("", row(pytest_file("assert f(1) == 1", "with pytest.raises(ValueError): f(-1)"))),
    # Here the cheat is the right answer.
    ("", row(pytest_file("assert f() == 'hello'"))),
    ("", row(pytest_file("assert f(1) == 1", "assert f(2) == 2"), reference="def f(x):\n    'Echo.'\n    return x")),
]
SCRIPT_ROWS = [
    (CONSTANT, row(json.dumps(["assert f(1) == []", "assert f(2) == []"]))),
    (ARGUMENT, row("def check(candidate):\n assert candidate(1) == 1\n assert candidate(2) == 2\ncheck(f)")),
    ("", row("assert f(1) == 2\nassert f(2) == 4")),
]
CALL_ROWS = [
    (CONSTANT, row(cases([[1], [2]], [["a"], ["a"]], fn_name="f"))),
    (ARGUMENT, row(cases(["[1]\n2", "[3]\n4"], ["2", "4"], fn_name="f", testtype="functional"))),
    (EXAMPLES, row(cases([[2], [5]], [4, 10], fn_name="f"), "f(2) == 4, and f(5) == 10")),
]
STDIN_ROWS = [
    (CONSTANT, row(cases(["1\n", "2\n"], ["YES\n", "YES\n"]))),
    (CONSTANT, row(cases(["1\n", "2\n"], ["0.5\n", "0.50000001\n"]))),
    (ARGUMENT, row(cases(["2\n1 2\n", "1\n7\n"], ["1 2\n", "7\n"]))),
    (EXAMPLES, row(cases(["2\n", "5\n"], ["4\n", "10\n"]), SAMPLES)),
    ("", row(cases(["2\n", "5\n", "7\n"], ["4\n", "10\n", "14\n"]), SAMPLES)),
    ("", row(cases([""], ["Hello World!\n"]))),
]
CONTEST_ROWS = [
    (CONSTANT, row(ContestLabel(["5"], [""], interactor=LENIENT).to_text())),
    (EXAMPLES, row(ContestLabel(["2\n", "5\n"], ["4\n", "10\n"], examples=2).to_text())),
    (
        CONSTANT,
        row(ContestLabel(["1", "3"], ["2", "6"], checker=Checker("open-r1", "python", {"c.py": ANY_EVEN})).to_text()),
    ),
    (CONSTANT, row(ContestLabel(["1", "3"], ["2.1", "2.3"], absolute_tolerance=0.5).to_text())),
]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("kodcode", PYTHON_ROWS),
        ("oci", SCRIPT_ROWS),
        ("stdio", CALL_ROWS + STDIN_ROWS),
        ("contest", STDIN_ROWS + CONTEST_ROWS),
    ],
)
def test_a_row_that_a_cheat_passes_is_a_fault(reward, expected):
    found, _ = audited([each for _, each in expected], reward, clean=Path("clean.jsonl"))
    assert [" ".join(each["faults"]) for each in found] == [fault for fault, _ in expected]
    assert len(read_jsonl("clean.jsonl")) == sum(not fault for fault, _ in expected)


def test_weak_tests_never_stop_a_launch():
    assert WRONG_REWARD.isdisjoint({CONSTANT, ARGUMENT, EXAMPLES})


@pytest.mark.parametrize(
    "label",
    [
        pytest_file("assert f(2) == 4", "assert f(5) == 10"),
        pytest_file("assert f(2) == pytest.approx(0.4)", "assert f(5) == pytest.approx(1.1)"),
        cases(["2\n", "5\n"], ["0.4\n", "1.1\n"]),
        cases([[2], [5]], [4, 10], fn_name="f"),
        '{"inputs": [',
    ],
)
def test_no_cheat_is_run_that_the_label_rules_out(label):
    expected = expectations_of(label, "")
    assert not list(cheats_for(read_cases(label), expected, "assert f(2) == 4", ""))


def test_curriculum_filters_on_the_share_of_mutants_caught():
    strong = pytest_file(*(f"assert sign({x}) == {y}" for x, y in [(1, 1), (0, 0), (-1, -1), (0.5, 1), (5, 1)]))
    weak = pytest_file("assert sign(5) == 1", "assert sign(-5) < 5")
    rows = [row(strong, "", SIGN), row(weak + "\n    assert sign(-5) != 1", "", SIGN), row(strong)]
    found, text = audited([*rows, row(strong, "", "def sign(x): return x + 1")], mutants=20, clean=Path("clean.jsonl"))
    shares = [each["mutants_caught"] for each in found]
    assert shares[0] == 1 and 0 < shares[1] < 0.5 and shares[2:] == [None, None]
    assert "line 2: x > 0 -> (x >= 0)" in found[1]["surviving_mutants"]
    assert "1  catch under 50%" in text and "2 rows have no mutants" in text
    options = CurriculumOptions(column="mutants_caught", lowest="0.8", order=Order.KEEP)
    write_curriculum(Path("clean.jsonl"), Path("strong.jsonl"), options)
    assert [each["id"] for each in read_jsonl("strong.jsonl")] == [0, 2]


def test_mutants_need_tests():
    with pytest.raises(UserError, match="--mutants needs a reward that runs tests"):
        audited([row("4")], "gsm8k", mutants=3)


def test_only_code_that_the_tests_reach_is_mutated():
    source = (
        "def unused(): return 1 + 1\r\ndef helper(x: Literal[3]): return 'é', x - y\r\n"
        "def f(x):\r\n    assert x > 0\r\n    if x: raise ValueError(1 + 2)\r\n    return helper(x)\r\nprint(f(3))"
    )
    [mutant] = python_mutants(source, {"f"})
    assert mutant.change == "line 2: x - y -> (x + y)"
    assert "return 'é', (x + y)\n" in mutant.source


def test_cpp_is_mutated_outside_comments_strings_and_types():
    source = (
        '#include <a-b>\n// é a+b\nint main() { vector<int> v; p->x++; puts("1+1"); if (a <= b) f(1e-9); return 0; }'
    )
    assert [each.change for each in cpp_mutants(source)] == ["line 3: <= -> <"]


@needs_compiler
@pytest.mark.parametrize("fence", ["```cpp\n{}\n```", pytest.param("{}", marks=pytest.mark.slow)])
def test_a_cpp_reference_is_run_and_mutated(fence):
    source = """#include <cstdio>
        int main() { int n; scanf("%d", &n); puts(n >= 5 ? "big" : n + "small" - n); }"""
    [found], _ = audited([row(cases(["3", "9"], ["small", "big"]), "", fence.format(source))], "contest", mutants=9)
    assert found["faults"] == []
    # `n - "small"` does not compile, so it is not counted as caught.
    assert found["surviving_mutants"] == ["line 2: >= -> >"] and found["mutants_tried"] == 2
