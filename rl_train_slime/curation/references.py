"""A row's reference solution, and other code of ours, as the response that a policy would have given."""

from rl_train_slime.data.interface import blocks_of, fenced, parsed
from rl_train_slime.data.rows import Row
from rl_train_slime.rewards import Answer
from rl_train_slime.rewards.extraction import END_OF_THINKING
from rl_train_slime.scoring.answers import make_answer

FULL_REWARD = 1.0
"""What a right answer is taken to get from a reward that runs no tests."""


def reference_of(row: Row) -> str:
    reference = row.metadata.get("reference")
    return reference if isinstance(reference, str) and reference.strip() else ""


def as_code(source: str, comment: str = "") -> str:
    return "\n\n".join(fenced(f"{block}\n# {comment}" if comment else block) for block in blocks_of(source))


def as_response(reference: str) -> str:
    """For a reward that need not be about code: only a program is put in a fence."""
    is_program = ("def " in reference or "print(" in reference) and parsed(reference)
    return as_code(reference) if is_program else reference


def answer_to(row: Row, response: str, *, after_thinking: bool) -> Answer:
    return make_answer(row.prompt, f"{END_OF_THINKING}\n{response}" if after_thinking else response, row.label)
