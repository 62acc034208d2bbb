"""The rewards that run a label's tests against the answer's code, in the sandbox."""

import json
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

from rl_train_slime.errors import UserError
from rl_train_slime.rewards.contract import Answer, GraderFault, Status, Verdict
from rl_train_slime.rewards.extraction import code_blocks, final_text
from rl_train_slime.sandbox import Ending, Limits, Outcome, Sandbox, SandboxFault, check_backend

_TRIVIAL = Answer("", "```python\ndef one():\n    return 1\n```", "def test_one():\n    assert one() == 1\n")
_STATUS_OF_ENDING = {Ending.TIMEOUT: Status.TIMEOUT, Ending.MEMORY: Status.MEMORY, Ending.ABORTED: Status.FAILED}


class _UnitTests(ABC):
    harness: ClassVar[str]

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sandbox = Sandbox(f"rl_train_slime.rewards.harness.{self.harness}:start", limits)

    @abstractmethod
    def value(self, verdict: Verdict) -> float:
        """The reward for an answer whose code was run."""

    def score(self, answer: Answer) -> Verdict:
        blocks = code_blocks(final_text(answer.response))
        if not blocks:
            return Verdict(self.lowest(answer), Status.NO_ANSWER, detail="no complete block of Python code")
        # A trainer may pass a data set's column as it is, such as a list of asserts.
        label = answer.label if isinstance(answer.label, str) else json.dumps(answer.label, default=str)
        try:
            outcome = self._sandbox.run({"prompt": str(answer.prompt), "blocks": blocks, "label": label})
        except SandboxFault as fault:
            raise GraderFault(f"the sandbox failed: {fault}") from fault
        verdict = _read(outcome)
        return replace(verdict, reward=self.value(verdict))

    def lowest(self, answer: Answer) -> float:
        return -1.0

    def check_ready(self) -> None:
        check_backend(self._limits)
        try:
            verdict = self.score(_TRIVIAL)
        except GraderFault as fault:
            raise UserError(f"Tests cannot run here: {fault}. Check that this Python has pytest.") from fault
        if verdict.status != Status.PASSED:
            raise UserError(
                f"A trivial right answer does not pass in the sandbox: {verdict.detail}. "
                "Raise sandbox.cpu_seconds or sandbox.memory_mb."
            )

    def close(self) -> None:
        self._sandbox.close()


class KodCode(_UnitTests):
    """The share of pytest tests passed, or -1 on a timeout."""

    harness = "pytest_file"

    def value(self, verdict: Verdict) -> float:
        return -1.0 if verdict.status == Status.TIMEOUT else verdict.tests_passed / max(verdict.tests_total, 1)


class OpenCodeInstruct(_UnitTests):
    """1 if every assert passes, and otherwise 0."""

    harness = "assert_script"

    def value(self, verdict: Verdict) -> float:
        return float(verdict.status == Status.PASSED)


def _read(outcome: Outcome) -> Verdict:
    """The harness sends a tally at each stage. Passes count only if it lived to send the last one and return."""
    if outcome.ending == Ending.ABORTED and not outcome.messages:
        raise GraderFault(f"the harness failed before the answer ran: {outcome.detail}")
    match outcome.messages[-1:]:
        case [{"passed": int(passed), "total": int(total), "detail": str(detail)}] if 0 <= passed <= total:
            pass
        case _:
            passed, total, detail = 0, 0, "no readable report"
    if outcome.ending != Ending.FINISHED:
        return Verdict(None, _STATUS_OF_ENDING[outcome.ending], 0, total, outcome.detail)
    return Verdict(None, Status.PASSED if 0 < passed == total else Status.FAILED, passed, total, detail)
