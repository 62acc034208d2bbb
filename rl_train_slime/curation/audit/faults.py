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
    SHARED_PROCESS = "shared_process"
    UNNAMED = "unnamed"
    BAD_LABEL = "bad_label"
    UNSOLVABLE = "unsolvable"
    FORM_UNASKED = "form_unasked"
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
    Fault.SHARED_PROCESS: "an answer could forge its score, so training leaves the row out by default",
    Fault.UNNAMED: "the prompt does not name what the tests call",
    Fault.BAD_LABEL: "the reward cannot read the label",
    Fault.UNSOLVABLE: "no answer is right",
    Fault.FORM_UNASKED: "the prompt does not ask for the form that the reward reads",
    Fault.TOO_LONG: "the prompt is too long for the model",
    Fault.DUPLICATE: "an earlier row asks the same",
    Fault.OVERLAP: "it is also held out for evaluation",
    Fault.BAD_ROW: "it could not be read",
    Fault.GRADER_ERROR: "the grader failed, so the row was not checked",
}
WRONG_REWARD = frozenset({Fault.EMPTY_PASSES, Fault.NOT_COLLECTED, Fault.MISSING_PACKAGE, Fault.BAD_LABEL})
"""With any of these, the reward does not tell right answers from wrong ones."""


def is_sound(findings: Findings) -> bool:
    """A row that shares the answer's process counts as sound, since a recipe may choose to keep it."""
    return findings.keys() <= {Fault.SHARED_PROCESS}
