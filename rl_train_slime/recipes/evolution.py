"""The keys of the ES engine."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from rl_train_slime.recipes.section import Section


class Evolution(Section):
    population: Annotated[int, Field(ge=2)] = 30
    sigma: PositiveFloat = 0.001
    alpha: PositiveFloat = 0.0005
