"""Finds the start of the reply that a prompt wrote for the model: a thought, an `<answer>` or a block of code."""

import functools
import re
from dataclasses import dataclass

from rl_train_slime.rewards.fences import START_OF_CODE, find_blocks
from rl_train_slime.rewards.tags import masked

OPEN_THOUGHT = "<think>\n"
CLOSED_THOUGHT = "<think></think>\n"
_START_OF_TURN = re.compile(
    r"""
      (?:<[|\uff5c][^<>\s]{1,40}>|<start_of_turn>|<assistant>)(?:assistant|model)?(?=\ ?(?:\n|\Z|</?think>|```))
    | \[/INST\] | \n(?:\#\#\#\ )?(?:Assistant|ASSISTANT|Response|(?P<user>User|USER|Human)):
    """,
    re.VERBOSE,
)
_NOT_IN_A_SENTENCE = r"""(?<![\w,] )(?<![`'"])"""
_LAST_OPENING = re.compile(rf"{_NOT_IN_A_SENTENCE}<(?:answer|reasoning)>\s*+\Z")
_JUST_OPENED = re.compile(rf"{_NOT_IN_A_SENTENCE}<think>\s*+\Z")
_LEFT_EMPTY = re.compile(rf"{_NOT_IN_A_SENTENCE}<think>\s*+</think>\s*+\Z")
_TAG_STARTS_A_LINE = re.compile(r"^ ?</?think>", re.MULTILINE)
# Where no template shows whose turn it is, anything more, or anything after a colon, is likelier to be an example.
_BEGUN = re.compile(r"(?:(?<![^\n])(?<!:\n)(?<!:\n\n)|(?<=Answer:\n))<think>\n[^\s<][^\n<]*+\s*+\Z")
_FINISHED = re.compile(r"(?<![^\n])<think>[^<]*+</think>\n\n\Z")
_LINE_OF_CODE = re.compile(rf"^[ \t]*+{START_OF_CODE}", re.MULTILINE)
_MARKS = ("think>", "<answer>", "<reasoning>", "```", "~~~")
_ANY_CLOSING_FENCE = "\n" + "`" * 16


@dataclass(frozen=True)
class Prefill:
    thought: str = ""
    """OPEN_THOUGHT, CLOSED_THOUGHT or nothing. What the prompt thought is not the model's, so it is left out."""
    tag: str = ""
    block: str = ""
    """An opening fence, and any code after it."""

    def joined_to(self, response: str, *, has_ended: bool = False) -> str:
        """The whole reply. A model may ignore the prefill and start afresh, or end its turn without the last fence."""
        if response.lstrip().startswith("<think>"):
            return response
        if self.block and has_ended and _LINE_OF_CODE.search(response):
            response += _missing_fence(_joined(self.block, response))
        if self.block and _continues_block(joined := _joined(self.block, response), response):
            return self.thought + self.tag + joined
        return self.thought + self.tag + (response.lstrip("\n") if self.thought else response)


@functools.lru_cache(64)  # The samples of a group share their prompt.
def prefill_of(prompt: str) -> Prefill:
    """What the prompt's last turn leaves open, and whether it closed a thought."""
    if not any(mark in prompt for mark in _MARKS):
        return Prefill()
    *_, start = None, *_START_OF_TURN.finditer(prompt)
    turn = prompt[start.end() if start else 0 :].replace("\r\n", "\n")
    if _JUST_OPENED.search(turn):
        return Prefill(OPEN_THOUGHT)
    if _LEFT_EMPTY.search(turn):
        return Prefill(CLOSED_THOUGHT)
    words, block = _split_at_open_block(turn)
    words, tag = masked(words), ""
    if opening := _LAST_OPENING.search(words):
        words, tag = words[: opening.start()], opening[0]
    return Prefill(_thought_in(words, is_models_turn=bool(start and not start["user"])), tag, block)


def _split_at_open_block(turn: str) -> tuple[str, str]:
    *_, last = None, *find_blocks(turn + _ANY_CLOSING_FENCE)
    if last and last.opening.fence and last.opening.start < len(turn) <= last.end_of_code:
        return turn[: last.opening.start], " " * last.opening.indent + turn[last.opening.start :]
    return turn, ""


def _thought_in(words: str, *, is_models_turn: bool) -> str:
    if is_models_turn and _TAG_STARTS_A_LINE.search(words):
        return OPEN_THOUGHT if words.rfind("<think>") > words.rfind("</think>") else CLOSED_THOUGHT
    if _JUST_OPENED.search(words) or _BEGUN.search(words):
        return OPEN_THOUGHT
    return CLOSED_THOUGHT if _LEFT_EMPTY.search(words) or _FINISHED.search(words) else ""


def _joined(block: str, response: str) -> str:
    """A data set may have stripped the newline after the fence. The model may also be the one to name the language."""
    lacks_newline = "\n" not in block and not re.match(r"\w*+[ \t]*+[\r\n]", response)
    return f"{block}\n{response}" if lacks_newline else block + response


def _missing_fence(joined: str) -> str:
    """Return the line that closes the prompt's block, if that runs to the end of the text."""
    text = joined.replace("\r\n", "\n")
    block = next(find_blocks(text), None)
    return f"\n{block.opening.fence}" if block and block.end_of_code == len(text) else ""


def _continues_block(joined: str, response: str) -> bool:
    """Whether the response's first fence closes the prompt's block, rather than opening one of its own."""
    blocks = list(find_blocks(joined.replace("\r\n", "\n")))
    if not blocks or not blocks[0].is_closed:
        return False
    return all(block.is_closed for block in blocks) or bool(_LINE_OF_CODE.search(response.partition("```")[0]))
