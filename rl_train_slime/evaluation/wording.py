"""What a run's figures call the part of a response that its reward looks for."""

import contextlib

from rl_train_slime.errors import UserError
from rl_train_slime.rewards.answers import ANSWER_REWARDS
from rl_train_slime.rewards.catalogue import JUDGED_REWARD
from rl_train_slime.rewards.mix import parts_of


def form_and_content(reward: str) -> tuple[str, str]:
    """As in "it finished the form, and the content inside it was right"."""
    with contextlib.suppress(UserError):  # A report may be of a run with no recipe, or of another version's.
        if parts_of(reward).keys() & {*ANSWER_REWARDS, JUDGED_REWARD}:
            return "marked answer", "content"
    return "code block", "code"
