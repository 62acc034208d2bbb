"""Finds the answer in a response: the text after the thinking, and the blocks of Python in that text."""

import re
import textwrap

END_OF_THINKING = "</think>"
_START_OF_THINKING = re.compile(r"""<think>(?<![`'"]<think>)""")  # In quotes it is only mentioned.
_LONGEST_STOP_TOKEN = 48
_STOP_TOKEN = re.compile(r"(?:<[|\uff5c][^<>\s]+[|\uff5c]>|</s>|<eos>|<end_of_turn>)\Z")
_OPENING_FENCE = re.compile(
    r"(?P<before>(?:[^`]|`[^`]+`)*?)(?P<fence>`{3,}|^~{3,})[ \t]*(?P<language>[\w+#-]*)(?P<rest>[^`]*)"
)
_PYTHON = frozenset({"", "python", "python3", "py", "py3"})
_NESTED_INDENT = 4
_LONGEST_OPENING_LINE = 2000  # Matching is quadratic at worst, and holds the interpreter lock.


def final_text(response: str) -> str:
    """What follows the last `</think>`, without stop tokens. Empty if the model was still thinking."""
    text = response.rpartition(END_OF_THINKING)[2]
    return "" if _is_thinking(text) else without_stop_tokens(text)


def without_stop_tokens(text: str) -> str:
    end = len(text)
    while True:
        while end and text[end - 1].isspace():
            end -= 1
        if not (stop := _STOP_TOKEN.search(text, max(0, end - _LONGEST_STOP_TOKEN), end)):
            return text[:end]
        end = stop.start()


def _is_thinking(text: str) -> bool:
    """A tag within a finished block of code belongs to that code."""
    tags = len(_START_OF_THINKING.findall(text))
    return tags > 0 and tags > sum(len(_START_OF_THINKING.findall(block)) for block in code_blocks(text))


def code_blocks(text: str) -> list[str]:
    """The fenced blocks that are Python or name no language, in order. One that is never closed is left out."""
    blocks: list[str] = []
    opening: re.Match[str] | None = None
    lines: list[str] = []
    for line in re.split(r"\r\n?|\n", text):
        if opening is None or _opens_again(line, opening):
            opening, lines = _opening_fence(line), []
        elif (last_line := _before_closing_fence(line, opening)) is None:
            lines.append(line)
        else:
            code = _dedent("\n".join([*lines, last_line])).strip("\n")
            if opening["language"].lower() in _PYTHON and code.strip():
                blocks.append(code)
            opening = None
    return blocks


def _opening_fence(line: str) -> re.Match[str] | None:
    if "```" not in line and not line.startswith("~~~python"):
        return None
    match = _OPENING_FENCE.fullmatch(line) if len(line) <= _LONGEST_OPENING_LINE else None
    only_mentioned = match and match["before"].strip() and match["rest"].strip()
    return None if only_mentioned else match


def _opens_again(line: str, opening: re.Match[str]) -> bool:
    """A block that was never closed must not swallow the next one."""
    return line.rstrip().lower() == f"{opening['before']}{opening['fence']}python"


def _before_closing_fence(line: str, opening: re.Match[str]) -> str | None:
    """The code on the line that closes the block. None for any other line."""
    code, fence, after = line.partition(opening["fence"])
    if not fence:
        return None
    if code.strip():  # Backticks in a string or a comment close nothing.
        return code if not after.strip() and "#" not in code else None
    opening_indent = len(opening["before"]) - len(opening["before"].lstrip())
    return "" if len(code) < opening_indent + _NESTED_INDENT else None  # A deeper fence is part of a docstring.


def _dedent(code: str) -> str:
    """For a block inside a list item. textwrap also blanks lines of spaces, which would change string literals."""
    return textwrap.dedent(code) if code.lstrip("\n")[:1].isspace() else code
