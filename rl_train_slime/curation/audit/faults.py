"""What can be wrong with a row."""

from enum import StrEnum


class Fault(StrEnum):
    """Users' files and scripts hold these names."""

    REFERENCE_FAILS = "reference_fails"
    EMPTY_PASSES = "empty_passes"
    NOT_COLLECTED = "not_collected"
    FLAKY = "flaky"
    SLOW = "slow"
    MISSING_PACKAGE = "missing_package"
    UNNAMED = "unnamed"
    TOO_LONG = "too_long"
    DUPLICATE = "duplicate"
    OVERLAP = "overlap"
    BAD_ROW = "bad_row"
    GRADER_ERROR = "grader_error"


Findings = dict[Fault, str]
"""Each fault of one row, with its evidence."""

MEANINGS = {
    Fault.REFERENCE_FAILS: "the reference solution fails",
    Fault.EMPTY_PASSES: "an answer that does nothing passes",
    Fault.NOT_COLLECTED: "the tests never get to run",
    Fault.FLAKY: "the same answer gets different results",
    Fault.SLOW: "a right answer comes near the time limit",
    Fault.MISSING_PACKAGE: "a module that it imports is not installed",
    Fault.UNNAMED: "the prompt does not name what the tests call",
    Fault.TOO_LONG: "the prompt is too long for the model",
    Fault.DUPLICATE: "an earlier row asks the same",
    Fault.OVERLAP: "it is also held out for evaluation",
    Fault.BAD_ROW: "it could not be read",
    Fault.GRADER_ERROR: "the grader failed, so the row was not checked",
}
WRONG_REWARD = frozenset({Fault.EMPTY_PASSES, Fault.NOT_COLLECTED, Fault.MISSING_PACKAGE})
"""With any of these, the reward does not tell right answers from wrong ones."""
