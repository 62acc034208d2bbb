"""Which side of a split a file or a data set's split is on, by its name."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Literal

from rl_train_slime.data.reading.streams import Choose
from rl_train_slime.errors import UserError, some_of

Side = Literal["train", "eval"]
_SIDE_OF_WORD: dict[str, Side] = {"train": "train", "training": "train"}
_SIDE_OF_WORD |= dict.fromkeys(("test", "val", "valid", "validation", "dev", "eval"), "eval")


def side_named(name: str) -> Side | None:
    """By the last such word in its own name, or else by a folder that has just such a name."""
    path = PurePosixPath(name.lower())
    words = [path.parent.name, *re.findall("[a-z]+", path.name)]
    return next((_SIDE_OF_WORD[word] for word in reversed(words) if word in _SIDE_OF_WORD), None)


def only(side: Side) -> Choose:
    return partial(_files_of, side)


def _files_of(side: Side, holder: str, names: Sequence[str]) -> Sequence[str]:
    sides = {name: side_named(name) for name in names}
    named = [name for name in names if sides[name] == side]
    unnamed = [name for name in names if sides[name] is None]
    if chosen := named or (unnamed if side == "train" or len(unnamed) == len(names) else []):
        return chosen
    words = "train" if side == "train" else "test or val"
    raise UserError(f"{holder} has no file with {words} in its name. Name one, as in {holder}/NAME: {some_of(names)}.")
