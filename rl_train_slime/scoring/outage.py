"""Tells a grader that has stopped working from one that fails on a problem or two."""

from rl_train_slime.rewards import Answer, Status, Verdict
from rl_train_slime.rewards.label_faults import is_label_fault

MIN_ERRORS = 20
MIN_PROBLEMS = 4
MAX_ERRORS = 256  # More than the answers that anyone draws for one problem.


class Outage:
    """The present run of `error` verdicts, other than those of faulty labels."""

    def __init__(self) -> None:
        self.errors = 0
        self._problems: set[int] = set()

    def note(self, answer: Answer, verdict: Verdict) -> None:
        if verdict.status == Status.NO_ANSWER or is_label_fault(verdict):
            return  # It is no failure of the grader's, and since it may need no sandbox, no sign of life either.
        if verdict.status == Status.ERROR:
            self.errors += 1
            self._problems.add(hash((answer.prompt, answer.label)))
        else:
            self.errors = 0
            self._problems.clear()

    @property
    def is_plain(self) -> bool:
        return self.errors >= (MIN_ERRORS if len(self._problems) >= MIN_PROBLEMS else MAX_ERRORS)
