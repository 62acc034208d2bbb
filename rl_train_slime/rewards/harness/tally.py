"""What a problem's tests report."""

from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST_DETAIL = 300


@dataclass(frozen=True)
class Tally:
    passed: int
    total: int
    detail: str = ""

    @classmethod
    def of(cls, outcomes: Sequence[str | None]) -> "Tally":
        """Each outcome is why a test failed, or None for a pass."""
        failures = [outcome for outcome in outcomes if outcome is not None]
        return cls(len(outcomes) - len(failures), len(outcomes), failures[0] if failures else "")


def describe(error: BaseException) -> str:
    try:
        message = str(error).partition("\n")[0]
    except BaseException:  # The error may be the answer's, and do anything.
        message = ""
    return (f"{type(error).__name__}: {message}" if message else type(error).__name__)[:_LONGEST_DETAIL]
