"""Finds the parts of a response that a prompt asked to have marked. Each takes time in proportion to the text."""

import functools
import re

from rl_train_slime.rewards.fences import find_blocks

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<(?=/?(?:think|reasoning|answer)>)")
_THINKING_TAG = re.compile(r"<(?=/?think>)")
_MENTION = re.compile(
    r"""
      (?<![`\w])(``?+)[^`\n]++\1(?![`\w])
    | (?<!\w)(?:[rf]?"[^"\n]*+"|'[^'\n]*+'|\u201c[^\u201c\u201d\n]*+\u201d)(?!\w)
    | [`'"]<think> | \(</?think>\) | \*\*</?think>\*\*
    # Within a sentence: after a word that ends no thought, or before one that starts no answer.
    | \b(?:an?|the|and|or|of|to|at|on|in|by|with|from|after|before|between|until|first|last|closing
      |opening|stray|each|every|any|no|for|as|like|when|if|without|past|through|including|following|contain(?:s|ing)?)
      \ </?think>(?=[.,;:)](?!\.)|\ [a-z])
    | <think>\ (?:tag|token|marker|block|section)s?\b
    | (?<=\w\ )(?:
        </think>(?:\ (?:and|or|is|tag|token|marker|block)s?\b|[.,;:)](?!\S))
      | <think>(?:\ ?(?:\.\.\.|\u2026)\ ?</think>|(?=[.,;:)]|\ [a-z]))
    )
    """,
    re.VERBOSE | re.ASCII,
)

_EXAMPLE = re.compile(r"(?:(?<=\S )|(?<=\())<think>(?:\w[^<\n]{0,80}+| [\w ]{1,40} |)</think>")
"""A short thought within a line. After code, it is likelier to explain that code than to withdraw it."""


@functools.lru_cache(4)  # A reward looks for several tags in one reply.
def masked(text: str) -> str:
    """The text at the same length, without the `<` of each tag that is part of the code or is only mentioned."""
    if not _TAG.search(text):
        return text
    lines = text.replace("\r\n", " \n").replace("\r", "\n")
    parts: list[str] = []
    position = 0
    for block in find_blocks(lines):
        if block.is_closed:
            start, end = block.opening.end, block.end_of_code
            tags = _TAG if block.opening.may_be_python else _THINKING_TAG  # A model may show its answer as XML.
            parts += _masked_prose(lines[position:start], follows_code=bool(parts)), tags.sub(" ", lines[start:end])
            position = end
    return "".join([*parts, _masked_prose(lines[position:], follows_code=bool(parts))])


def _masked_prose(text: str, *, follows_code: bool) -> str:
    lines = (_EXAMPLE.sub(_without_tags, text) if follows_code else text).split("\n")
    return "\n".join(_MENTION.sub(_without_tags, line) if "<" in line and _TAG.search(line) else line for line in lines)


def _without_tags(mention: re.Match[str]) -> str:
    return _TAG.sub(" ", mention[0])


def last_tagged(text: str, tag: str) -> str | None:
    """What is within the last finished `<tag>`. One in quotes or in code counts only if there is no other."""
    for searched in (masked(text), text):
        end = searched.rfind(f"</{tag}>")
        if (start := searched.rfind(f"<{tag}>", 0, max(end, 0))) >= 0:
            return text[start + len(f"<{tag}>") : end]
    return None


def last_boxed(text: str) -> str | None:
    """What is within the last `\\boxed{}`. None if that one is never closed, as it supersedes any before it."""
    if not (start := max((box.end() for box in _BOX.finditer(text)), default=0)):
        return None
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return None


def reasons_then_answers(text: str, tag: str, between: str | None = None) -> bool:
    """Whether the text is one `<tag>` block and then one `<answer>` block, with `between` or any space between."""
    marks = (f"<{tag}>", f"</{tag}>", "<answer>", "</answer>")
    text = text.strip()
    if not (all(text.count(mark) == 1 for mark in marks) and text.startswith(marks[0]) and text.endswith(marks[3])):
        return False
    gap, answer, _ = text.partition(marks[1])[2].partition(marks[2])
    return bool(answer) and (not gap.strip() if between is None else gap == between)
