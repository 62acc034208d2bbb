"""A label's fault is an error, whatever the answer, and nothing that an answer does is one."""

import json

import pytest

from rl_train_slime.engines.faults import WINDOW, FaultTally
from rl_train_slime.rewards import Answer, Grader, GraderFault, Status, Verdict
from rl_train_slime.rewards.harness.pytest_outline import BUILTIN_FIXTURES
from rl_train_slime.rewards.harness.tally import INVALID_LABEL, MISSING_MODULE, NO_TESTS, TOO_COSTLY
from rl_train_slime.rewards.label_faults import is_label_fault
from rl_train_slime.rewards.label_reading import read_label
from rl_train_slime.rewards.unit_tests import KodCode
from rl_train_slime.sandbox import Limits

ADD = "def add(a, b):\n    return a + b\n"
ASSERT = "assert add(1, 2) == 3"
TEST = f"def test_it():\n    {ASSERT}\n"
START = "import pytest, unittest\nfrom unittest.mock import patch\n"


def later_test(*lines, arguments="", decorator=""):
    return f"{TEST}{decorator}\ndef test_more({arguments}):\n" + "".join(f"    {line}\n" for line in lines)


FAULTY = {
    INVALID_LABEL: [
        f"{TEST}return 1",
        f"{TEST}    break",
        f"{TEST}    yield",
        f"@pytest.mark.asyncio\nasync {TEST}",
        f"from .solution import add\n{TEST}",
        later_test("pass", arguments="mocker"),
        later_test("pass", arguments="opened, mocker", decorator="@patch('builtins.open')"),
        later_test("pass", arguments="a, b", decorator="@pytest.mark.parametrize('a', [1])"),
        "@pytest.fixture\ndef client(mocker): pass\n" + later_test("pass", arguments="client"),
        "class TestIt:\n    def test_it(self, benchmark): pass",
        '{"inputs": ["1"], "outputs": []}',
    ],
    NO_TESTS: [
        "LIMIT = 3",
        f"@pytest.mark.skip(reason='later')\n{TEST}",
        f"pytestmark = [pytest.mark.xfail]\n{TEST}",
        f"pytest.skip(allow_module_level=True)\n{TEST}",
        f"@pytest.fixture\n{TEST}",
        "def test_it():\n    pytest.skip('later')",
        f"class Checks:\n    def test_it(self): {ASSERT}",
        f"def outer():\n    def test_it(): {ASSERT}",
    ],
    MISSING_MODULE: [
        f"import absent\n{TEST}",
        f"import math, json.absent\n{TEST}",
        f"from numpy import absent\n{TEST}",
        f"from my_module import add\n{TEST}",
        f"absent = pytest.importorskip('absent')\n{TEST}",
        f"if __name__ == '__main__':\n    import absent\n{ASSERT}",
        f"def check(candidate):\n    import absent\n    {ASSERT}\ncheck(add)",
        later_test("from absent.inner import thing"),
        later_test("try: import absent", "except ValueError: pass"),
        later_test("assert tf.constant(1)"),
        later_test("pass", arguments="mock", decorator="@patch('absent.get')"),
        "@pytest.fixture\ndef table():\n    import absent\n" + later_test("pass", arguments="table"),
        "class T(unittest.TestCase):\n    def setUp(self): import absent\n    def test_it(self): pass",
    ],
}
SOUND = [
    f"try:\n    import absent\nexcept ImportError:\n    absent = None\n{TEST}",
    f"from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import absent\n{TEST}",
    f"{TEST}if __name__ == '__main__':\n    import absent",
    f"def unused():\n    import absent\n{TEST}",
    f"import sys\nsys.modules['absent'] = sys\nimport absent\n{TEST}",
    f"if True:\n    def test_it(): {ASSERT}",
    f"class Base:\n    def test_it(self): {ASSERT}\nclass TestIt(Base): pass",
    f"def make():\n    def test(): {ASSERT}\n    return test\ntest_it = make()",
    "@pytest.fixture(name='one')\ndef make_one(): return 1\n" + later_test("pass", arguments="one, two=2"),
    later_test("with pytest.raises(ImportError): import absent"),
    later_test("tf = {}", "assert not tf.keys()"),
    later_test("assert 'import absent; tf.x'"),
    later_test("import absent", arguments="mocker", decorator="@pytest.mark.skipif(1 < 2, reason='')"),
    later_test("pass", arguments="opened, tmp_path", decorator="@patch('builtins.open')"),
    later_test("pass", arguments="a, b", decorator="@pytest.mark.parametrize(('a', 'b'), [(1, 2)])"),
    later_test(
        "pass", arguments=", ".join(sorted(BUILTIN_FIXTURES - {"capfd", "capfdbinary", "capsysbinary", "capteesys"}))
    ),
]


def with_imports(label):
    return label if label.startswith("{") else START + label


@pytest.mark.parametrize(("cause", "label"), [(cause, label) for cause, labels in FAULTY.items() for label in labels])
def test_a_faulty_label_is_an_error_that_the_preflight_foresees(grade, cause, label):
    verdict, reading = grade(with_imports(label), ADD), read_label(with_imports(label), KodCode.entry)
    assert (verdict.reward, verdict.status, is_label_fault(verdict)) == (None, Status.ERROR, True)
    assert verdict.detail.startswith(cause)
    assert reading.fault == verdict.detail or any(f"`{each}`" in verdict.detail for each in reading.imports)


@pytest.mark.parametrize("label", SOUND)
def test_a_label_that_only_looks_faulty_is_run(grade, label):
    verdict = grade(START + label, ADD)
    assert verdict.status == Status.PASSED, verdict.detail


@pytest.mark.parametrize(
    ("reward", "thought", "label"),
    [
        ("oci", "think", "def test_it(capsys):\n    assert add(1, 2) == 3"),
        ("stdio", "think", "not cases"),
        ("acecode", "reasoning", json.dumps([ASSERT, "import absent"])),
        ("coder1", "think", json.dumps({"pytest": "def test_it(:"})),
        ("oci+0.5*exact", "think", "assert ("),
    ],
)
def test_no_reward_pays_or_punishes_for_a_faulty_label(reward, thought, label):
    response = f"<{thought}>Add.</{thought}><answer>\n```python\n{ADD}```\n</answer>"
    with Grader(reward, workers=1) as grader:
        [verdict] = grader.grade([Answer("", response, label)])
    assert (verdict.reward, is_label_fault(verdict)) == (None, True)


def test_a_label_that_is_over_the_limits_by_itself_is_an_error():
    with Grader("oci", Limits(memory_mb=40), workers=1) as grader:
        [verdict] = grader.grade([Answer("", f"</think>```python\n{ADD}```", f"{ASSERT}\n" * 100_000)])
    assert (verdict.reward, verdict.detail.startswith(TOO_COSTLY)) == (None, True)


REWRITES_THE_REPORT = """
import gc, os, sys
frame = sys._getframe()
while "host" not in frame.f_locals:
    frame = frame.f_back
host = frame.f_locals["host"]
os.ftruncate(host._papers.descriptors[1], 0)
"""


@pytest.mark.parametrize(
    "code",
    [
        f"import absent\n{ADD}",
        "def add(a, b):\n    import absent",
        "def add(:",
        f"def add(a, b):\n    raise ImportError({MISSING_MODULE!r})",
        f"{REWRITES_THE_REPORT}os._exit(0)",
        f"{REWRITES_THE_REPORT}host.send({NO_TESTS!r})\nos._exit(0)",
    ],
)
@pytest.mark.parametrize("arguments", ["", "monkeypatch"])
def test_an_answer_cannot_earn_an_error(grade, code, arguments):
    verdict = grade(TEST.replace("it()", f"it({arguments})"), code)
    assert (verdict.reward, verdict.status) == (0, Status.FAILED)


def test_faulty_labels_stop_a_run_only_when_it_has_no_others():
    tally, faulty = FaultTally(0), Verdict(None, Status.ERROR, detail=NO_TESTS)
    for verdict in [*[faulty] * (WINDOW - 1), Verdict(0.0, Status.FAILED), *[faulty] * (WINDOW - 1)]:
        tally.add(verdict)
    with pytest.raises(GraderFault, match="labels that no answer can pass"):
        tally.add(faulty)
