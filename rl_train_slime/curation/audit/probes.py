"""The faults that show only when a row's tests are run. The training reward itself runs them, in the sandbox."""

import re
import time
from collections import Counter
from dataclasses import dataclass

from rl_train_slime.curation.audit.faults import Fault, Findings
from rl_train_slime.curation.references import answer_to, as_code, as_response, reference_of
from rl_train_slime.data.rows import Row
from rl_train_slime.rewards import Grader, Status, Verdict
from rl_train_slime.rewards.contract import GraderFault
from rl_train_slime.rewards.expectations import Expectations
from rl_train_slime.rewards.harness.tally import INVALID_LABEL, NO_TESTS, NOT_COLLECTED, CollectionError

_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '([^'.]+)")
# Stand-ins for the answer's functions can cause any other error while the tests are collected.
_TESTS_OWN_ERRORS = (CollectionError, ImportError, NameError, FileNotFoundError)
_NEVER_RUN = (INVALID_LABEL, NO_TESTS, *(f"{NOT_COLLECTED}: {error.__name__}" for error in _TESTS_OWN_ERRORS))


@dataclass(frozen=True)
class Prober:
    grader: Grader
    runs_tests: bool
    """False for a user's own reward, whose answers need not be code."""
    repeats: int
    slow_seconds: float
    after_thinking: bool

    def findings(self, row: Row, expected: Expectations) -> Findings:
        try:
            return self._of_idle_answers(row, expected) | self._of_reference(row)
        except GraderFault as fault:
            return {Fault.GRADER_ERROR: str(fault)}

    def _of_idle_answers(self, row: Row, expected: Expectations) -> Findings:
        verdict = self._grade(row, as_code("pass") if self.runs_tests else "")
        if verdict.status == Status.PASSED:
            return {
                Fault.EMPTY_PASSES: "an empty answer gets the full reward" if self.runs_tests else "it scores above 0"
            }
        if not self.runs_tests:
            return {}
        if names := sorted(filter(str.isidentifier, expected.names)):
            verdict = self._grade(row, as_code("\n".join(f"def {name}(*_, **__): pass" for name in names)))
            if verdict.status == Status.PASSED:
                return {Fault.EMPTY_PASSES: "functions that do nothing pass every test"}
        if reference_of(row):
            return {}  # A right answer is the better witness of the rest.
        never_ran = {Fault.NOT_COLLECTED: verdict.detail} if verdict.detail.startswith(_NEVER_RUN) else {}
        return _missing_package(verdict) or never_ran

    def _of_reference(self, row: Row) -> Findings:
        if not (reference := reference_of(row)):
            return {}
        verdicts, seconds = [], []
        for run in range(self.repeats):
            # The comment differs, or the grader would remember its first verdict.
            response = as_code(reference, f"run {run}") if self.runs_tests else as_response(reference)
            started = time.monotonic()
            verdicts.append(verdict := self._grade(row, response))
            seconds.append(time.monotonic() - started)
            if verdict.status == Status.TIMEOUT and not run:
                return dict.fromkeys((Fault.REFERENCE_FAILS, Fault.SLOW), verdict.detail)
        findings = _of_verdicts(verdicts)
        if self.runs_tests and min(seconds) > self.slow_seconds:  # The fastest, since a busy machine only adds time.
            findings[Fault.SLOW] = f"the reference takes {min(seconds):.1f} s, over {self.slow_seconds:g} s"
        return findings

    def _grade(self, row: Row, response: str) -> Verdict:
        [verdict] = self.grader.grade([answer_to(row, response, after_thinking=self.after_thinking)])
        if verdict.status == Status.ERROR:
            raise GraderFault(verdict.detail)
        return verdict


def _of_verdicts(verdicts: list[Verdict]) -> Findings:
    """For the runs of one reference."""
    counts = Counter(verdict.status for verdict in verdicts)
    if not (failure := next((verdict for verdict in verdicts if verdict.status != Status.PASSED), None)):
        return {}
    cause = failure.detail or f"its reward is {failure.reward}"
    if passes := counts[Status.PASSED]:
        return {Fault.FLAKY: f"the reference passed {passes} of {len(verdicts)} runs: {cause}"}
    if missing := _missing_package(failure):
        return missing
    if failure.detail.startswith((INVALID_LABEL, NO_TESTS, NOT_COLLECTED)):
        return {Fault.NOT_COLLECTED: cause}
    tally = f"{failure.tests_passed} of {failure.tests_total} tests pass: " if failure.tests_total else ""
    return {Fault.REFERENCE_FAILS: tally + cause}


def _missing_package(verdict: Verdict) -> Findings:
    match = _MISSING_MODULE.search(verdict.detail)
    return {Fault.MISSING_PACKAGE: f"no module named {match[1]}"} if match else {}
