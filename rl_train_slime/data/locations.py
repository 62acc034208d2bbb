"""Finds a recipe's default data wherever CodeRM-NT's zips, or what was unpacked from them, were put."""

import shlex
from pathlib import Path

from rl_train_slime.data.reading.streams import explained
from rl_train_slime.data.sides import Side
from rl_train_slime.errors import UserError


def located(given: str, side: Side) -> str:
    """`given` itself, unless it is missing and has the name of a prepared file."""
    from rl_train_slime.data.sources import SOURCES  # numpy would slow a plan, which needs only `elsewhere`.

    path = Path(given).expanduser()
    source = next((each for each in SOURCES.values() if each.hub and each.file_name(side) == path.name), None)
    with explained(given):
        if source is None or path.exists() or any(folder.is_file() for folder in path.parents):
            return given
        if found := elsewhere(path):
            return str(found)
    command = shlex.join(["rl-train", "data", "prepare", source.name, "--out", str(path.parent)])
    raise UserError(f"{given} does not exist. Make it with: {command}")


def elsewhere(path: Path) -> Path | None:
    """For data/kodcode/FILE: one folder up or down, or in kodcode.zip in either of those two folders."""
    folder = path.parent
    unpacked = (folder / folder.name / path.name, folder.parent / path.name)
    zips = (folder / f"{folder.name}.zip", folder.parent / f"{folder.name}.zip")
    packed = (archive / path.name for archive in zips if archive.is_file())
    return next(filter(Path.is_file, unpacked), None) or next(packed, None)
