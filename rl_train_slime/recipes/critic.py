"""The keys of PPO's critic. docs/ppo.md describes them for users."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from rl_train_slime.recipes.section import Section, Share


class Critic(Section):
    lr: PositiveFloat = 1e-5
    """It follows the same schedule as `train.lr`."""
    value_clip: PositiveFloat = 0.5
    """How far a step's training may move a token's value before the loss stops rewarding the move."""
    gamma: Share = 1.0
    """The discount for each token."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 1.0
    """At 1 an advantage rests on the reward alone, and at 0 on the next token's value."""
