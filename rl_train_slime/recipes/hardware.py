"""The keys that say where a run goes on."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from rl_train_slime.recipes.section import Port, Section, Share


class Gpus(Section):
    train: PositiveInt = 1
    rollout: PositiveInt = 1
    """GPUs that generate. Unused when colocated, since the training GPUs do it."""
    per_engine: PositiveInt = 1
    """GPUs in each SGLang engine."""
    colocate: bool = False
    memory_share: Share | None = None
    """The share of a GPU's memory that SGLang takes."""
    nvls: bool = False
    """Set NCCL_NVLS_ENABLE by whether this machine has NVLink."""
    reward: NonNegativeInt | Literal["cpu"] | None = None
    """The reward model's number among the visible GPUs. The default is the last."""

    @property
    def generating(self) -> int:
        return self.train if self.colocate else self.rollout

    @property
    def total(self) -> int:
        return self.train if self.colocate else self.train + self.rollout


class Parallel(Section):
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    cp: PositiveInt = 1
    tokens_per_gpu: PositiveInt = 4608
    """Micro-batches are packed up to this many tokens on each GPU."""


class Ray(Section):
    address: Annotated[str, Field(pattern=r"^https?://[^@\s]+$")] | None = None
    """The dashboard URL of a cluster to join. Without it the launcher starts its own."""
    port: Port = 6379
    dashboard_port: Port = 8265


class Slurm(Section):
    pass
