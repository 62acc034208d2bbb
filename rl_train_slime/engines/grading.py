"""How every engine grades: the recipe's reward, limits and workers."""

import math

from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Grader
from rl_train_slime.rewards.cores import available_cores


def grader_for(recipe: Recipe, reward: str, processes: int = 1) -> Grader:
    """`processes` is how many on this machine grade at the same time."""
    workers = workers_each(recipe, reward, processes)
    return Grader(reward, recipe.sandbox.limits, require_thinking=recipe.model.thinking, workers=workers)


def workers_each(recipe: Recipe, reward: str, processes: int) -> int | None:
    if recipe.sandbox.workers is None and reward == "coderm":
        return None  # Its workers only wait for a server, so the grader's own number suits any machine.
    return math.ceil((recipe.sandbox.workers or available_cores()) / processes)
