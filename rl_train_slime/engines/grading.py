"""How every engine grades: the recipe's reward and limits, and no training on a grader's failure."""

import math
from collections.abc import Sequence

from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Grader, GraderFault, Verdict
from rl_train_slime.rewards.cores import available_cores


def grader_for(recipe: Recipe, reward: str, processes: int = 1) -> Grader:
    """`processes` is how many on this machine grade at the same time."""
    workers = workers_each(recipe, reward, processes)
    return Grader(reward, recipe.sandbox.limits, require_thinking=recipe.model.thinking, workers=workers)


def workers_each(recipe: Recipe, reward: str, processes: int) -> int | None:
    if recipe.sandbox.workers is None and reward == "coderm":
        return None  # Its workers only wait for a server, so the grader's own number suits any machine.
    return math.ceil((recipe.sandbox.workers or available_cores()) / processes)


def rewards_of(verdicts: Sequence[Verdict]) -> list[float]:
    """Any number put in place of a missing reward would move its group's baseline, so the run stops instead."""
    rewards = []
    for verdict in verdicts:
        if verdict.reward is None:
            raise GraderFault(f"The grader failed, so the run stops rather than learn from a guess: {verdict.detail}")
        rewards.append(verdict.reward)
    return rewards
