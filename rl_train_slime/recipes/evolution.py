"""The keys of the ES engine."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from rl_train_slime.recipes.section import Section


class Evolution(Section):
    population: Annotated[int, Field(ge=2, le=100_000)] = 30
    """Noisy copies of the model that each step tries."""
    sigma: PositiveFloat = 0.001
    """The standard deviation of the noise on each weight."""
    alpha: PositiveFloat = 0.0005
    """The weights move by this times the mean of each member's noise, weighted by its standardised fitness."""
    fixed_prompts: bool = False
    """Every step has the first step's prompts."""
    batch: PositiveInt = 32
    """Prompts that a worker answers at once."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the weights that answer. `auto` is bfloat16 on a GPU that has it. Updates are always in float32."""
    workers: PositiveInt = 1
    """On the CPU, with one core each. On GPUs, each GPU has one."""
