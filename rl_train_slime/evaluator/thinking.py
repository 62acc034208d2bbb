"""Learns whether a model thinks: from its templated prompt where that is known, and otherwise from its replies."""

from collections.abc import Sequence

from rl_train_slime.rewards.extraction import (
    END_OF_THINKING,
    has_finished_thinking,
    is_still_thinking,
    starts_in_thinking,
    without_stop_tokens,
)
from rl_train_slime.rewards.prefill import CLOSED_THOUGHT, prefill_of

_START_OF_THINKING = "<think>"


def opens_thought(templated: str) -> bool:
    return templated.rstrip().endswith(_START_OF_THINKING) or starts_in_thinking(templated)


def closes_thought(templated: str) -> bool:
    """Whether the template ends the thought itself, as Qwen3's does with `enable_thinking` off."""
    return templated.rstrip().endswith(END_OF_THINKING) or prefill_of(templated).thought == CLOSED_THOUGHT


def within_thought(reply: str) -> str:
    """The reply after the `<think>` that its template wrote. Without it, a draft would pass for the answer."""
    # As in training, a reply that ends with its answer block has answered.
    has_answered = END_OF_THINKING not in reply and without_stop_tokens(reply).endswith("</answer>")
    return reply if has_answered or reply.lstrip().startswith(_START_OF_THINKING) else _START_OF_THINKING + reply


def unfinished_thoughts(replies: Sequence[tuple[str, bool | None]]) -> list[int]:
    """The positions of the replies that have no tags only because they end in a thought that the template opened.

    Each reply comes with whether it was cut off, or None if that is not known.
    """
    plain: dict[int, bool | None] = {}
    thoughts = only_closed = 0
    for position, (reply, cut) in enumerate(replies):
        if (is_closed := has_finished_thinking(reply)) or is_still_thinking(reply):
            thoughts += 1
            only_closed += is_closed and not reply.lstrip().startswith(_START_OF_THINKING)
        elif reply:
            plain[position] = cut
    # One stray tag must not cost the other replies their answers, so it takes a majority.
    perhaps_whole = sum(not cut for cut in plain.values())
    thinks, template_opens = thoughts >= max(1, perhaps_whole), only_closed > perhaps_whole
    return [position for position, cut in plain.items() if (cut and thinks) or (cut is None and template_opens)]
