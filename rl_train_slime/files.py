"""Atomic writes: a reader sees the old file or the new one, never a part."""

import json
import uuid
from collections.abc import Iterable
from os import fsync
from pathlib import Path
from typing import Any


def write_text(path: Path, pieces: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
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
