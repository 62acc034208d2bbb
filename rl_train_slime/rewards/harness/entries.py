"""What the fork servers serve. A job is a prompt and an answer's blocks, and the shared text is the label."""

import gc
import importlib
from collections.abc import Callable
from typing import Any, Protocol

from rl_train_slime.rewards.harness import guest
from rl_train_slime.rewards.harness.assert_script import AssertScript
from rl_train_slime.rewards.harness.case_lists import looks_like_cases, read_cases
from rl_train_slime.rewards.harness.program import UNPARSABLE
from rl_train_slime.rewards.harness.python_tests import PythonTests
from rl_train_slime.rewards.harness.stdio import problem_of
from rl_train_slime.rewards.harness.tally import Tally, describe
from rl_train_slime.sandbox import Host, Serve

# Importing any of them costs more than grading a whole answer. numpy is loaded with the harness itself.
_PRELOADED = (
    *("bisect", "cmath", "collections", "copy", "dataclasses", "enum", "functools", "heapq", "itertools", "math"),
    *("numpy.linalg", "numpy.random", "queue", "random", "statistics", "string", "time", "typing", "unittest"),
)


class Problem(Protocol):
    """One label's tests, prepared once for all of its answers. Preparing runs neither them nor an answer."""

    total: int
    """Counted from the label, for when the tests never get to run."""
    note: str
    """Goes into the detail of every verdict."""

    def grade(self, prompt: str, blocks: list[str], host: Host) -> Tally: ...


class _Judge:
    def __init__(self, prepare: Callable[[str], Problem]) -> None:
        self._prepare = prepare
        self._problem: Problem | None = None

    def __call__(self, job: dict[str, Any], host: Host) -> None:
        host.send(vars(Tally(0, 0)))
        try:
            problem = self._problem = self._problem or self._prepare(host.shared())
        except (*UNPARSABLE, TypeError) as error:
            host.send(vars(Tally(0, 0, f"the label is not a valid test: {describe(error)}")))
            return
        host.send(vars(Tally(0, problem.total)) | {"note": problem.note})
        host.send(vars(problem.grade(job["prompt"], job["blocks"], host)) | {"note": problem.note})
        gc.collect()  # So that nothing of this answer's is finalised during the next.


def _serve(serve: Serve, prepare: Callable[[str], Problem]) -> None:
    for name in _PRELOADED:
        importlib.import_module(name)
    guest.warm_up()
    serve(_Judge(prepare), guest.main)


def asserts(serve: Serve) -> None:
    _serve(serve, lambda label: PythonTests(AssertScript(label)))


def cases(serve: Serve) -> None:
    _serve(serve, lambda label: problem_of(read_cases(label)))


def pytest_files_or_cases(serve: Serve) -> None:
    from rl_train_slime.rewards.harness.pytest_file import PytestFile, Runner, in_a_session

    def serve_with(runner: Runner) -> None:
        def prepare(label: str) -> Problem:
            return problem_of(read_cases(label)) if looks_like_cases(label) else PythonTests(PytestFile(runner, label))

        _serve(serve, prepare)

    in_a_session(serve_with)
