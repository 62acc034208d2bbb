"""How every engine grades: the recipe's reward and limits, and no training on a grader's failure."""

from collections.abc import Sequence

from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Grader, GraderFault, Verdict


def grader_for(recipe: Recipe, reward: str) -> Grader:
    return Grader(reward, recipe.sandbox.limits, require_thinking=recipe.model.thinking)


def rewards_of(verdicts: Sequence[Verdict]) -> list[float]:
    """Any number put in place of a missing reward would move its group's baseline, so the run stops instead."""
    rewards = []
    for verdict in verdicts:
        if verdict.reward is None:
            raise GraderFault(f"The grader failed, so the run stops rather than learn from a guess: {verdict.detail}")
        rewards.append(verdict.reward)
    return rewards
