"""Finds out whether OUT can be written, before hours of grading depend on it."""

import contextlib
import os
import tempfile
from pathlib import Path

from rl_train_slime.errors import UserError

_STANDARD_OUTPUTS = (1, 2)


def checked_destination(out: Path) -> Path:
    """The file to replace. A link is followed, so that it stays a link."""
    target = Path(os.path.realpath(out))
    try:
        if out.exists():
            _check_replaceable(out)
        folder = next(parent for parent in target.parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None
    return target


def _check_replaceable(out: Path) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file's name, such as {out / 'scored.jsonl'}.")
    if not out.is_file() or any(_is_open_as(out, descriptor) for descriptor in _STANDARD_OUTPUTS):
        raise UserError(f"{out} is a device, a pipe or this command's own output. Give --out a file of its own.")
    if not os.access(out, os.W_OK):
        raise UserError(f"{out} is read-only. Choose another --out.")


def _is_open_as(path: Path, descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
