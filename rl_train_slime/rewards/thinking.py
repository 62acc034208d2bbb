"""The rule for a response that must finish its thinking."""

from collections.abc import Callable

from rl_train_slime.rewards.contract import Answer, Status, Verdict
from rl_train_slime.rewards.extraction import END_OF_THINKING, has_finished_thinking, whole_reply

UNFINISHED = f"no {END_OF_THINKING}"


def verdict_if_unfinished(answer: Answer, lowest: Callable[[Answer], float]) -> Verdict | None:
    """None if the response or the prompt closed the thought."""
    if has_finished_thinking(whole_reply(answer)):
        return None
    return Verdict(lowest(answer), Status.NO_ANSWER, detail=UNFINISHED)
