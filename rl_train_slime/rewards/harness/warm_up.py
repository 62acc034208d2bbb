"""Prepares a fork server, so that its children inherit what each would otherwise have to import, cache or adapt."""

import atexit
import importlib
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from rl_train_slime.rewards.crossing.frames import Pipes
from rl_train_slime.rewards.harness import guest
from rl_train_slime.rewards.harness.names import SOLUTION
from rl_train_slime.rewards.harness.tally import Problem
from rl_train_slime.sandbox import SandboxFault

# Importing any of them costs more than grading a whole answer. numpy is loaded with the harness itself.
_PRELOADED = (
    *("bisect", "cmath", "collections", "copy", "dataclasses", "enum", "functools", "heapq", "itertools", "math"),
    *("numpy.linalg", "numpy.random", "queue", "random", "statistics", "string", "time", "typing", "unittest"),
)
_ROUNDS = 12  # Python adapts a function's code after about eight calls.
_OWN_FRAMES = 20

ANSWER = """
from typing import List
class Box:
    def get(self): return [1.5, {"a": (1, None)}]
def pairs(items: List[int]):
    if not items:
        raise ValueError("empty")
    return [[item, item] for item in items]
"""
TESTS = """
from solution import pairs
def test_data():
    assert pairs([1, 2]) == [[1, 1], [2, 2]] and len(pairs(list(range(20)))) == 20
def test_object():
    assert Box().get() == [1.5, {"a": (1, None)}]
def test_error():
    try:
        pairs("")
    except ValueError:
        return
    assert False
def test_wrong():
    assert pairs([1]) == []
"""
CASES = '{"fn_name": "pairs", "inputs": [[[1]], [[2]], [[3]], [[]]], "outputs": [[[1, 1]], [[2, 2]], [[3, 3]], []]}'
_PASSES = 3


class _InThisProcess:
    """A host whose guest is a thread. It only ever runs the code above."""

    def start_guest(self, descriptors: Mapping[int, int]) -> None:
        self.pipes = Pipes(descriptors[guest.INCOMING], descriptors[guest.OUTGOING])
        self.thread = threading.Thread(target=guest.obey, args=[self.pipes])
        self.thread.start()

    def allow(self, seconds: float) -> None:
        pass

    def retire(self) -> None:
        pass


def warm_up(prepare: Callable[[str], Problem], label: str) -> None:
    for name in _PRELOADED:
        importlib.import_module(name)
    kept, digits = (sys.stdout, sys.stderr, sys.modules["__main__"]), sys.get_int_max_str_digits()
    for _ in range(_ROUNDS):
        host: Any = _InThisProcess()
        tally = prepare(label).grade("", [ANSWER], host)
        host.thread.join()
        host.pipes.close()
        if tally.passed != _PASSES:
            raise SandboxFault(f"the harness does not work with this Python and pytest: {tally.detail}")
    sys.stdout, sys.stderr, sys.modules["__main__"] = kept
    sys.set_int_max_str_digits(digits)
    sys.modules.pop(SOLUTION, None)
    _look_like_a_new_interpreter()


def _look_like_a_new_interpreter() -> None:
    depth, frame = _OWN_FRAMES, sys._getframe()
    while frame.f_back:
        depth, frame = depth + 1, frame.f_back
    sys.setrecursionlimit(sys.getrecursionlimit() + depth)
    sys.argv = [f"{SOLUTION}.py"]
    atexit._clear()
