"""All that is random in a run follows from `run.seed` and the step, so workers agree and a resume needs no state."""

import hashlib
import random

from rl_train_slime.data.rows import Row
from rl_train_slime.recipes import Recipe


def seed_of(*parts: int | str) -> int:
    """Hashed, since sums would give runs with neighbouring seeds each other's noise, a step apart."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def member_seeds(recipe: Recipe, step: int) -> list[int]:
    return [seed_of(recipe.run.seed, step, member) for member in range(recipe.es.population)]


def rows_of_step(recipe: Recipe, rows: list[Row], step: int) -> list[Row]:
    """Each pass through the data has its own order, and leaves out the rows that would not fill a step."""
    size = recipe.rollout.prompts
    passes, batch = divmod(0 if recipe.es.fixed_prompts else step - 1, len(rows) // size)
    if recipe.data.shuffle:
        rows = random.Random(seed_of(recipe.run.seed, "order", passes)).sample(rows, len(rows))
    return rows[batch * size : (batch + 1) * size]
