"""How every engine grades: the recipe's reward, limits and workers."""

import math
import os

from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Grader
from rl_train_slime.rewards.catalogue import is_remote
from rl_train_slime.rewards.cores import available_cores
from rl_train_slime.rewards.mix import parts_of

TRAINING_OUTAGE_SECONDS = 600.0  # Long enough for the launcher to restart a server with a 7B model.


def grader_for(
    recipe: Recipe, reward: str, processes: int = 1, *, default_outage_seconds: float | None = TRAINING_OUTAGE_SECONDS
) -> Grader:
    """`processes` is how many on this machine grade at the same time."""
    outage_seconds = recipe.sandbox.outage_seconds
    return Grader(
        reward,
        recipe.sandbox.limits,
        require_thinking=recipe.model.thinking,
        workers={part: workers_each(recipe, part, processes) for part in parts_of(reward)},
        outage_seconds=default_outage_seconds if outage_seconds is None else outage_seconds,
        environment=os.environ | recipe.reward_variables,
    )


def workers_each(recipe: Recipe, part: str, processes: int) -> int | None:
    if recipe.sandbox.workers is None and is_remote(part, os.environ):
        return None  # Its workers only wait for a server, so the grader's own number suits any machine.
    return math.ceil((recipe.sandbox.workers or available_cores()) / processes)
