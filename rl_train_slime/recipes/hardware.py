"""The keys that say where a run goes on."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt
from pydantic_core import PydanticCustomError

from rl_train_slime.recipes.section import Port, Section, Share


def _written_as(pattern: str, form: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise PydanticCustomError("form", "Input should be {form}", {"form": form})
        return text

    return AfterValidator(check)


# These go into #SBATCH lines, where a space, a quote or a newline would start another option.
SlurmName = Annotated[str, _written_as(r"\w[\w.,+@-]*", "a name of letters, digits and . , _ + @ -")]
SlurmTime = Annotated[str, _written_as(r"(\d{1,4}-)?\d{1,6}(:\d\d){0,2}", "a time such as 90, 12:00:00 or 2-00:00:00")]
SlurmSize = Annotated[str, _written_as(r"\d+[KMGT]?", "a size such as 64G")]
OneLine = Annotated[str, _written_as(r"[^\x00-\x1f-][^\x00-\x1f]*", "one line that does not start with -")]


class Gpus(Section):
    nodes: PositiveInt = 1
    """Machines that share `train` and `rollout` equally."""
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
    """Read only by `plan --slurm`."""

    partition: SlurmName | None = None
    account: SlurmName | None = None
    time: SlurmTime | None = None
    cpus: PositiveInt | None = None
    """Cores on each node. Without it the job takes whole nodes."""
    memory: SlurmSize | None = None
    image: OneLine | None = None
    """The container: a .sif file for Apptainer, or else an image for Pyxis."""
    mounts: OneLine | None = None
    """Further folders for the container, with commas between."""
    requeues: NonNegativeInt = 20
