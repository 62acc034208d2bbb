"""What the caller, the fork server and the confined child agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NoReturn

BACKENDS: tuple[str, ...] = ("landlock", "seccomp")

Send = Callable[[Any], None]
"""Sends one JSON value from the confined child to the caller. It arrives even if the child dies afterwards."""

Handler = Callable[[Any, Send], None]
"""Does one job, in the confined child."""

Serve = Callable[[Handler], NoReturn]
"""Forks a confined child for each job, until the caller goes away."""


@dataclass(frozen=True)
class Limits:
    cpu_seconds: float = 10
    memory_mb: int = 1024
    """Address space that a job may add to that of the warm interpreter."""
    backend: str = "landlock"

    @property
    def wall_seconds(self) -> float:
        """The backstop for code that sleeps. It is generous, so that a loaded host does not change an outcome."""
        return 5 + 10 * self.cpu_seconds


class Ending(StrEnum):
    FINISHED = "finished"
    """The handler returned."""
    TIMEOUT = "timeout"
    MEMORY = "memory"
    ABORTED = "aborted"
    """The child raised, exited, crashed or broke one of the fixed caps."""


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    messages: list[Any]
    detail: str = ""


class SandboxFault(Exception):
    """The sandbox failed. This says nothing about the code that it was given."""
