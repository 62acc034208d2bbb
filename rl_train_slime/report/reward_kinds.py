"""What a status means under a run's reward, so that the page calls nothing a pass that is not one."""

from enum import Enum, auto

from pydantic import TypeAdapter

from rl_train_slime.errors import UserError
from rl_train_slime.evaluation.saved_answers import SavedAnswer
from rl_train_slime.report.records import read_records
from rl_train_slime.rewards import Status, Verdict
from rl_train_slime.rewards.catalogue import JUDGED_REWARD, MODEL_REWARD, RULE_REWARDS
from rl_train_slime.rewards.mix import is_mix, parts_of
from rl_train_slime.runs import RunDir, Split

SAVED_ANSWER = TypeAdapter(SavedAnswer)
SCORED = "scored"
"""The page's status for an answer that has only a score."""
PASS_OR_FAIL = (Status.PASSED, Status.FAILED)


class RewardKind(Enum):
    CORRECTNESS = auto()
    """An answer that passed is right."""
    TRUTHFULNESS = auto()
    """An answer that passed is right, and one that abstains is better than a wrong one."""
    SCORE = auto()
    """An answer that passed has a score above 0, as nonsense may."""


def kind_of(reward: str, folder: RunDir, split: Split) -> RewardKind:
    """Return the kind of the part that gives a mix its statuses. With no recipe, statuses are taken as they are."""
    try:
        parts = parts_of(reward).keys()
    except UserError:
        return RewardKind.CORRECTNESS
    if parts & RULE_REWARDS.keys():
        return RewardKind.CORRECTNESS
    if JUDGED_REWARD in parts:
        return RewardKind.TRUTHFULNESS
    if parts != {MODEL_REWARD} and _returns_verdicts(reward, folder, split):
        return RewardKind.CORRECTNESS
    return RewardKind.SCORE


def _returns_verdicts(reward: str, folder: RunDir, split: Split) -> bool:
    """Tell from saved answers whether a user's function returns a `Verdict`, which no setting records."""
    steps = folder.steps_with_answers(split)
    files = [folder.answers_file(split, step) for step in steps[:1] + steps[-1:]]
    try:
        answers = [answer for file in files for answer in read_records(file, SAVED_ANSWER, [])]
    except (UserError, OSError):  # The answers' own section reports it.
        return False
    return any(
        # A mix's reward is a sum, so its sign says nothing of one part's status.
        answer.tests_total or answer.detail or (not is_mix(reward) and answer.status != Verdict.of_score(score).status)
        for answer in answers
        if answer.status in PASS_OR_FAIL and (score := answer.reward) is not None
    )
