"""The rule for a response that must finish its thinking."""

from collections.abc import Callable

from rl_train_slime.rewards.contract import Answer, Status, Verdict
from rl_train_slime.rewards.extraction import END_OF_THINKING

UNFINISHED = f"no {END_OF_THINKING}"


def verdict_if_unfinished(answer: Answer, lowest: Callable[[Answer], float]) -> Verdict | None:
    if END_OF_THINKING in answer.response:
        return None
    return Verdict(lowest(answer), Status.NO_ANSWER, detail=UNFINISHED)
