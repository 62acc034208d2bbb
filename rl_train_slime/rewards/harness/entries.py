"""What the fork servers serve. A job is a prompt and an answer's blocks, and its text is the label."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from rl_train_slime.rewards.harness import guest, warm_up
from rl_train_slime.rewards.harness.assert_script import AssertScript
from rl_train_slime.rewards.harness.case_lists import looks_like_cases, read_cases
from rl_train_slime.rewards.harness.label_forms import is_pytest_file, unwrapped
from rl_train_slime.rewards.harness.program import UNPARSABLE
from rl_train_slime.rewards.harness.python_tests import PythonTests, Suite
from rl_train_slime.rewards.harness.stdio import problem_of
from rl_train_slime.rewards.harness.tally import INVALID_LABEL, Problem, Tally, describe
from rl_train_slime.rewards.harness.wasm_gaps import refusal_of
from rl_train_slime.sandbox import IN_WASM, Host, Serve

_PREPARED_LABELS = 64  # A trainer's answers arrive one at a time, with their groups interleaved.


class _Refused(Exception):
    pass


class _Judge:
    def __init__(self, prepare: Callable[[str], Problem]) -> None:
        self._prepare = functools.lru_cache(_PREPARED_LABELS)(prepare)

    def __call__(self, job: dict[str, Any], host: Host) -> None:
        try:
            problem = self._prepare(host.text())
        except _Refused as refusal:
            host.send(str(refusal))
            return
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
    _serve(serve, _asserts, warm_up.TESTS)


def cases(serve: Serve) -> None:
    _serve(serve, _cases, warm_up.CASES)


def pytest_files_or_cases(serve: Serve) -> None:
    """Pytest files, asserts or cases, as each label shows."""
    if IN_WASM:
        _serve(serve, functools.partial(_any_tests, None), warm_up.CASES)
    from rl_train_slime.rewards.harness.pytest_file import PytestFile, Runner, in_a_session

    def serve_with(runner: Runner) -> None:
        _serve(serve, functools.partial(_any_tests, functools.partial(PytestFile, runner)), warm_up.TESTS)

    in_a_session(serve_with)


def _any_tests(pytest_file: Callable[[str], Suite] | None, label: str) -> Problem:
    source = unwrapped(label)
    if looks_like_cases(source):
        return _cases(source)
    if pytest_file and (is_pytest_file(label) or "assert" not in source):
        return PythonTests(pytest_file(source))
    _check_wasm_can_run(label, takes_pytest_files=True)
    return _script(source)


def _cases(label: str) -> Problem:
    return problem_of(read_cases(unwrapped(label)))


def _script(label: str) -> Problem:
    return PythonTests(AssertScript(unwrapped(label)))


def _asserts(label: str) -> Problem:
    _check_wasm_can_run(label, takes_pytest_files=False)
    return _script(label)


def _check_wasm_can_run(label: str, *, takes_pytest_files: bool) -> None:
    if IN_WASM and (refusal := refusal_of(label, takes_pytest_files=takes_pytest_files)):
        raise _Refused(refusal)
