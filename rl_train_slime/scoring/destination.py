"""Finds out whether OUT can be written, before hours of grading depend on it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from rl_train_slime.data.outputs import check_apart, check_format, is_written_from
from rl_train_slime.errors import UserError

_STANDARD_OUTPUTS = (1, 2)


def checked_destination(out: Path, option: str = "--out") -> Path:
    """The file to replace. A link is followed, so that it stays a link."""
    target = Path(os.path.realpath(out))
    try:
        if out.exists():
            _check_replaceable(out, option)
        folder = next(parent for parent in target.parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Choose another {option}.") from None
    return target


def checked_outputs(
    outputs: Mapping[str, Path], inputs: Sequence[Path], mark: str, *, is_in_place: bool = False
) -> list[Path]:
    """The files to replace with rows of the first of `inputs`, for each option's path.

    `mark` is a column that the command adds to every row of its first output.
    """
    targets = [checked_destination(out, option) for option, out in outputs.items()]
    for option, out in outputs.items():
        check_format(out, option, is_in_place=is_in_place)
    paths = list(outputs.values())
    if not is_in_place:
        check_apart(paths, inputs, partial(is_written_from, inputs[0], paths, mark))
    return targets


@contextlib.contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """For a block that replaces `out` whole or not at all."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. It was not changed.") from None


def _check_replaceable(out: Path, option: str) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give {option} a file's name, such as {out / 'rows.jsonl'}.")
    if not out.is_file() or any(_is_open_as(out, descriptor) for descriptor in _STANDARD_OUTPUTS):
        raise UserError(f"{out} is a device, a pipe or this command's own output. Give {option} a file of its own.")
    if not os.access(out, os.W_OK):
        raise UserError(f"{out} is read-only. Choose another {option}.")


def _is_open_as(path: Path, descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
