"""What goes into a reward and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NO_ANSWER = "no_answer"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    ERROR = "error"
    """The grader failed, not the answer."""


@dataclass(frozen=True)
class Answer:
    prompt: str
    response: str
    label: str


@dataclass(frozen=True)
class Verdict:
    reward: float | None
    """None exactly when the status is `error`."""
    status: Status
    tests_passed: int = 0
    tests_total: int = 0
    detail: str = ""
    parts: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For a mix, each part's reward before its weight. Empty otherwise, and when the status is `error`."""

    @classmethod
    def of_score(cls, score: float) -> "Verdict":
        """For a reward that runs no tests, a score above 0 counts as a pass."""
        return cls(score, Status.PASSED if score > 0 else Status.FAILED)


class GraderFault(Exception):
    """The grader failed, so the answer has no score."""


class Reward(Protocol):
    """Making one is cheap. Its methods may block, and are called from several threads at once."""

    def score(self, answer: Answer) -> Verdict:
        """Raises GraderFault if there is no verdict."""

    def lowest(self, answer: Answer) -> float:
        """The reward for giving no answer."""

    def check_ready(self) -> None:
        """Raises UserError if this reward cannot work here."""

    def close(self) -> None: ...
