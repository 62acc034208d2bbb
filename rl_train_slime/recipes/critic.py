"""The keys of PPO's critic."""

from pydantic import PositiveFloat

from rl_train_slime.recipes.section import Section


class Critic(Section):
    lr: PositiveFloat = 1e-5
