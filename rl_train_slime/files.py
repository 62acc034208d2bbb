"""Atomic writes: a reader sees the old file or the new one, never a part."""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from os import fsync
from os.path import exists
from pathlib import Path
from typing import Any, Self

from rl_train_slime.errors import UserError


class Draft:
    """A file that appears at `path` when it is published. Until then it has no name, so a kill leaves nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Shortened, since the name may already be as long as a name can be.
        self._partial = path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex}.partial")
        try:
            descriptor = os.open(nearest_existing(path.parent), os.O_TMPFILE | os.O_RDWR, 0o666)
        except (OSError, AttributeError):  # NFS has no unnamed files, and nor has any system but Linux.
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        # A private file stays private. There may be no old file, and some mounts have no modes.
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
        self._file = os.fdopen(descriptor, "w", encoding="utf-8")
        self.write = self._file.write

    def finish(self) -> None:
        """All that takes time or can run out of space, so that several drafts can then be published at once."""
        self._file.flush()
        fsync(self._file.fileno())

    def publish(self) -> None:
        self.finish()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not exists(self._partial):  # noqa: PTH110
            self._take_name()
        self._partial.replace(self.path)

    def _take_name(self) -> None:
        descriptor = self._file.fileno()
        try:
            # Only when it is given a folder's descriptor does Python follow the link. An absolute path ignores it.
            os.link(f"/proc/self/fd/{descriptor}", self._partial, src_dir_fd=descriptor)
        except OSError:  # A mount may have no links, and a container no /proc.
            os.lseek(descriptor, 0, os.SEEK_SET)
            with os.fdopen(descriptor, "rb", closefd=False) as written, self._partial.open("xb") as copy:
                os.fchmod(copy.fileno(), stat.S_IMODE(os.fstat(descriptor).st_mode))
                shutil.copyfileobj(written, copy)
                copy.flush()
                fsync(copy.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # Whatever could not be written has already been reported.
            self._file.close()
        self._partial.unlink(missing_ok=True)


def write_text(path: Path, pieces: Iterable[str]) -> None:
    with Draft(path) as draft:
        for piece in pieces:
            draft.write(piece)
        draft.publish()


def write_json(path: Path, value: Any) -> None:
    write_text(path, [json.dumps(value, indent=2), "\n"])


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, (json.dumps(row) + "\n" for row in rows))


@contextlib.contextmanager
def folder_lock(folder: Path, refusal: str) -> Iterator[int]:
    """Keep other processes out. The lock lasts while any process holds the descriptor that this yields."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(refusal) from None
        yield lock.fileno()


def is_same_file(one: Path, other: Path) -> bool:
    """Whether both exist and are one file, through any symbolic or hard links."""
    with contextlib.suppress(OSError):
        return one.samefile(other)
    return False


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if exists(folder))  # noqa: PTH110 (never raises)


def folder_bytes(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size if file.is_file() else 0
    return total
