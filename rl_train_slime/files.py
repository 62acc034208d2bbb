"""Atomic writes: a reader sees the old file or the new one, never a part."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterable
from os import fsync
from os.path import exists
from pathlib import Path
from typing import Any


def write_text(path: Path, pieces: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Shortened, since the name may already be as long as a name can be.
    partial = path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            # A private file stays private. There may be no old file, and some mounts have no modes.
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            file.writelines(pieces)
            file.flush()
            fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, [json.dumps(value, indent=2), "\n"])


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, (json.dumps(row) + "\n" for row in rows))


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if exists(folder))  # noqa: PTH110 (never raises)
