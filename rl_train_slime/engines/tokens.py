"""Between rows and tokens, for the engines that generate with transformers."""

from collections.abc import Container
from typing import Any

from rl_train_slime.data.rows import Row


def templated(tokenizer: Any, row: Row) -> str:
    return str(tokenizer.apply_chat_template(row.prompt, tokenize=False, add_generation_prompt=True))


def until_end(token_ids: list[int], ends: Container[int]) -> list[int]:
    """With the token that ends the answer, and without the padding after it."""
    return next((token_ids[: index + 1] for index, token in enumerate(token_ids) if token in ends), token_ids)
