"""Short names that tell the runs apart."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from rl_train_slime.report.text import short_name

MAX_LABEL = 32


def labels_for(folders: Sequence[Path]) -> list[str]:
    """For absolute paths that all differ."""
    names = [_distinct_ending(folder, [other for other in folders if other != folder]) for folder in folders]
    if max(map(len, names)) > MAX_LABEL:
        names = _without_shared_words(names)
    labels = [short_name(name, MAX_LABEL) for name in names]
    if len(set(labels)) < len(labels):
        return [f"{number}: {label}" for number, label in enumerate(labels, start=1)]
    return labels


def _shared_start(*sequences: Sequence[str]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def _distinct_ending(folder: Path, others: Sequence[Path]) -> str:
    shared = max((_shared_start(folder.parts[::-1], other.parts[::-1]) for other in others), default=0)
    return str(Path(*folder.parts[-shared - 1 :]))


def _without_shared_words(names: list[str]) -> list[str]:
    """Default names spell out the main settings, most of which two runs share."""
    words = [name.split("-") for name in names]
    start = _shared_start(*words)
    end = _shared_start(*(each[start:][::-1] for each in words))
    trimmed = ["-".join(each[start : len(each) - end]) for each in words]
    return trimmed if all(trimmed) else names
