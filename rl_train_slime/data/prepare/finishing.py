"""Makes a problem into the row that is written, with a prompt that names what its tests call."""

from typing import Any

from rl_train_slime.data import prompts
from rl_train_slime.data.interface import blocks_of, interface_of
from rl_train_slime.data.rows import Messages, text_of
from rl_train_slime.data.sources.source import Problem
from rl_train_slime.rewards.expectations import UNREADABLE, Expectations, expectations_of


class Unusable(Exception):
    """The message is the reason that the row is dropped."""


def finished_row(problem: Problem, *, is_code: bool, request: str = prompts.ANSWER) -> dict[str, Any]:
    """Without `is_code`, the label may be anything, and the prompt says for itself how to answer, with no `request`."""
    statement = text_of(problem.statement)
    so_far = "\n\n".join([statement, *problem.additions])
    try:
        expected = expectations_of(problem.label, so_far)
    except UNREADABLE as error:
        if is_code:
            raise Unusable(f"its tests do not parse: {type(error).__name__}: {error}") from None
        expected = Expectations()
    naming = prompts.naming(so_far, interface_of(expected, problem.reference))
    paragraphs = [*problem.additions, *naming, *([request] if is_code else [])]
    additions = [each for each in paragraphs if each not in statement]  # It may have been prepared before.
    blocks = blocks_of(problem.reference) if is_code else []
    reference = blocks[0] if len(blocks) == 1 else problem.reference
    own = {"id": problem.id, "family": problem.family, "reference": reference}
    others = {key: value for key, value in problem.metadata.items() if key not in own}
    metadata = {key: value for key, value in (own | others).items() if value not in (None, "")}
    return {"prompt": _extended(problem.statement, additions), "label": problem.label, "metadata": metadata}


def _extended(prompt: str | Messages, paragraphs: list[str]) -> str | Messages:
    if not paragraphs:
        return prompt
    if isinstance(prompt, str):
        return "\n\n".join([prompt.rstrip(), *paragraphs])
    last = max(range(len(prompt)), key=lambda index: (prompt[index]["role"] == "user", index))
    extended = prompt[last] | {"content": str(_extended(prompt[last]["content"], paragraphs))}
    return [*prompt[:last], extended, *prompt[last + 1 :]]
