"""Finds the parts of a response that a prompt asked to have marked. Each takes time in proportion to the text."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def last_tagged(text: str, tag: str) -> str | None:
    """What is within the last finished `<tag>`."""
    before, closing, _ = text.rpartition(f"</{tag}>")
    _, opening, content = before.rpartition(f"<{tag}>")
    return content if opening and closing else None


def last_boxed(text: str) -> str | None:
    """What is within the last `\\boxed{}`. None if that one is never closed, as it supersedes any before it."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 1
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


def with_opening_thought(prompt: str, response: str) -> str:
    """A chat template may write the first `<think>` itself, and the model cannot be faulted for leaving it out."""
    is_opened = isinstance(prompt, str) and prompt.rstrip().endswith("<think>")
    return f"<think>{response}" if is_opened and not response.lstrip().startswith("<think>") else response
