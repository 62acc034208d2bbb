"""What the fork servers serve. A job is a prompt and an answer's blocks, and its text is the label."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from rl_train_slime.rewards.harness import guest, warm_up
from rl_train_slime.rewards.harness.assert_script import AssertScript
from rl_train_slime.rewards.harness.case_lists import looks_like_cases, read_cases
from rl_train_slime.rewards.harness.label_forms import unwrapped
from rl_train_slime.rewards.harness.program import UNPARSABLE
from rl_train_slime.rewards.harness.python_tests import PythonTests
from rl_train_slime.rewards.harness.stdio import problem_of
from rl_train_slime.rewards.harness.tally import INVALID_LABEL, Problem, Tally, describe
from rl_train_slime.sandbox import Host, Serve

_PREPARED_LABELS = 64  # A trainer's answers arrive one at a time, with their groups interleaved.


class _Judge:
    def __init__(self, prepare: Callable[[str], Problem]) -> None:
        self._prepare = functools.lru_cache(_PREPARED_LABELS)(lambda label: prepare(unwrapped(label)))

    def __call__(self, job: dict[str, Any], host: Host) -> None:
        try:
            problem = self._prepare(host.text())
        except (*UNPARSABLE, TypeError) as error:
            host.send(vars(Tally(0, 0, f"{INVALID_LABEL}: {describe(error)}")))
            return
        host.send(vars(Tally(0, problem.total)) | {"note": problem.note})
        host.send(vars(problem.grade(job["prompt"], job["blocks"], host)) | {"note": problem.note})
        gc.collect()  # So that nothing of this answer's is finalised during the next.
        gc.freeze()  # What is left is prepared labels, which need not be looked through again.


def _serve(serve: Serve, prepare: Callable[[str], Problem], example: str) -> None:
    warm_up.warm_up(prepare, example)
    serve(_Judge(prepare), guest.main)


def asserts(serve: Serve) -> None:
    _serve(serve, lambda label: PythonTests(AssertScript(label)), warm_up.TESTS)


def cases(serve: Serve) -> None:
    _serve(serve, lambda label: problem_of(read_cases(label)), warm_up.CASES)


def pytest_files_or_cases(serve: Serve) -> None:
    from rl_train_slime.rewards.harness.pytest_file import PytestFile, Runner, in_a_session

    def serve_with(runner: Runner) -> None:
        def prepare(label: str) -> Problem:
            return problem_of(read_cases(label)) if looks_like_cases(label) else PythonTests(PytestFile(runner, label))

        _serve(serve, prepare, warm_up.TESTS)

    in_a_session(serve_with)
