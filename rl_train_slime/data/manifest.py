"""Reads what a prepared folder's manifest says about its files."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_train_slime.data.reading.streams import MANIFEST

FORMAT_VERSION = 1
DROPPED_START = '  "dropped": [\n'


def read_manifest(folder: Path) -> dict[str, Any]:
    """Without the dropped rows, which may be millions. Empty if the folder has none of ours."""
    with contextlib.suppress(OSError, ValueError, RecursionError), (folder / MANIFEST).open(encoding="utf-8") as file:
        start = "".join(itertools.takewhile(lambda line: line != DROPPED_START, file))
        match manifest := json.loads(start[:-2] + "}" if start.endswith(",\n") else start):
            case {"format_version": int(version), "files": dict(files)} if version == FORMAT_VERSION:
                return dict(manifest) if all(isinstance(each, dict) for each in files.values()) else {}
    return {}


def file_digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def revision_of(digests: Sequence[str], *, is_folder: bool) -> str:
    """The manifest's `revision` for a file, or a folder of files, with these digests."""
    return f"sha256:{hashlib.sha256(''.join(digests).encode()).hexdigest() if is_folder else digests[0]}"
