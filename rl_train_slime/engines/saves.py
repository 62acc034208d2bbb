"""A run's checkpoints, whichever engine wrote them."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Save(ABC):
    step: int
    folder: Path

    @property
    def paths(self) -> list[Path]:
        """Everything that belongs to this checkpoint alone."""
        return [self.folder]

    @abstractmethod
    def flaw(self) -> str | None:
        """Why a run cannot go on from it, or None if it is whole."""


def last_whole(saves: Sequence[Save]) -> Save | None:
    return next((save for save in reversed(saves) if save.flaw() is None), None)


def numbered_folders(root: Path, prefix: str) -> list[tuple[int, Path]]:
    named = ((folder.name.removeprefix(prefix), folder) for folder in root.glob(f"{prefix}*") if folder.is_dir())
    return sorted((int(number), folder) for number, folder in named if number.isdecimal())


def missing(files: Iterable[Path]) -> str | None:
    return next((f"{file.name} is missing" for file in files if not file.is_file() or not file.stat().st_size), None)


def torn_archive(files: Iterable[Path]) -> str | None:
    """torch saves zips, whose index comes last."""
    return next((f"{file.name} is cut short" for file in files if not zipfile.is_zipfile(file)), None)
