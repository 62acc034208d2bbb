"""Rows kept on disk while their order is decided, so that memory does not grow with their size."""

import tempfile
from pathlib import Path
from typing import Self

from rl_train_slime.files import nearest_existing


class Spool:
    """It lies beside the output, since the temporary folder may be memory."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=nearest_existing(folder.absolute()))  # noqa: SIM115
        self._size = 0
        self._is_at_end = True

    def add(self, line: str) -> int:
        """Gives the position by which to read it."""
        position = self._size
        if not self._is_at_end:  # Seeking before every line would write each one by itself.
            self._file.seek(position)
            self._is_at_end = True
        self._size += self._file.write(line.encode())
        return position

    def line_at(self, position: int) -> str:
        self._is_at_end = False
        self._file.seek(position)
        return self._file.readline().decode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.raw.close()  # Without flushing, which would fail again on a full disk.
