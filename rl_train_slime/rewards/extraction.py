"""Finds the answer in a response: the text after the thinking, and the blocks of Python in that text."""

import re
import textwrap
from dataclasses import replace

from rl_train_slime.rewards.contract import Answer
from rl_train_slime.rewards.fences import find_blocks
from rl_train_slime.rewards.prefill import OPEN_THOUGHT, prefill_of
from rl_train_slime.rewards.tags import masked

END_OF_THINKING = "</think>"
_LONGEST_STOP_TOKEN = 48
_NAMED_STOP_TOKENS = "</s> <eos> <end_of_turn> <pad> <EOT> <file_sep> <turn|> <seed:eos> [|endofturn|]"
_STOP_TOKEN = re.compile(rf"(?:<[|\uff5c][^<>\s]+[|\uff5c]>|{'|'.join(map(re.escape, _NAMED_STOP_TOKENS.split()))})\Z")


def starts_in_thinking(prompt: str) -> bool:
    """Whether the prompt's end leaves a thought open."""
    return prefill_of(prompt).thought == OPEN_THOUGHT


def whole_reply(answer: Answer, *, with_prompts_thought: bool = True) -> str:
    """The response without stop tokens, after the tags and the start of a block that the prompt wrote for it."""
    prefill = prefill_of(answer.prompt if isinstance(answer.prompt, str) else "")
    prefill = prefill if with_prompts_thought else replace(prefill, thought="")
    response = without_stop_tokens(answer.response)
    return prefill.joined_to(response, has_ended=bool(answer.response[len(response) :].strip()))


def text_with_answer_block(answer: Answer) -> str:
    """The reply's final text. One that ends with `</answer>` has answered, even within the prompt's thought."""
    ends_with_it = without_stop_tokens(answer.response).endswith("</answer>")
    return final_text(whole_reply(answer, with_prompts_thought=not ends_with_it))


def blocks_in(answer: Answer) -> list[str]:
    """The blocks of Python that a response gives after its thinking."""
    return code_blocks(final_text(whole_reply(answer)))


def final_text(response: str) -> str:
    """What follows the last `</think>`, without stop tokens. Empty if the model was still thinking."""
    text = without_stop_tokens(response)
    after = masked(text).rpartition(END_OF_THINKING)[2]
    return "" if "<think>" in after else text[len(text) - len(after) :]


def is_still_thinking(reply: str) -> bool:
    """Whether the reply opens a thought and ends within it."""
    return "<think>" in masked(reply).rpartition(END_OF_THINKING)[2]


def has_finished_thinking(reply: str) -> bool:
    """Whether the reply closes a thought, and opens no other."""
    _, closing, after = masked(reply).rpartition(END_OF_THINKING)
    return bool(closing) and "<think>" not in after


def without_stop_tokens(text: str) -> str:
    end = len(text)
    while True:
        while end and text[end - 1].isspace():
            end -= 1
        if not (stop := _STOP_TOKEN.search(text, max(0, end - _LONGEST_STOP_TOKEN), end)):
            return text[:end]
        end = stop.start()


def code_blocks(text: str) -> list[str]:
    """The fenced blocks that are Python or name no language, in order. One that is never closed is left out."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return [
        code
        for block in find_blocks(text)
        if block.is_closed and block.opening.fence and block.opening.may_be_python
        if (code := _dedent(text[block.opening.end : block.end_of_code]).strip("\n")).strip()
    ]


def _dedent(code: str) -> str:
    """For a block inside a list item. textwrap also blanks lines of spaces, which would change string literals."""
    return textwrap.dedent(code) if code.lstrip("\n")[:1].isspace() else code
