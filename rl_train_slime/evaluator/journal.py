"""A file of JSON lines that grows a row at a time, and loses at most its unfinished last line to a kill."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from rl_train_slime.errors import UserError
from rl_train_slime.files import write_text

Row = TypeVar("Row", bound=BaseModel)


class Journal(Generic[Row]):
    def __init__(self, path: Path, kind: type[Row]) -> None:
        self.path, self._kind = path, kind

    def read(self) -> list[Row]:
        with self.path.open("rb") as lines:
            return [self._parsed(line, number) for number, line in enumerate(lines, start=1) if line.strip()]

    def recover(self) -> list[Row]:
        """The whole rows. An unfinished one is cut off, so that more can be added."""
        with self.path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        return self.read()

    def add(self, row: Row, *, sync: bool = False) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(_line(row))
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def replace(self, rows: Iterable[Row]) -> None:
        write_text(self.path, map(_line, rows))

    def _parsed(self, line: bytes, number: int) -> Row:
        try:
            return self._kind.model_validate(json.loads(line))
        except (ValueError, RecursionError):
            raise UserError(
                f"{self.path}, line {number} is damaged. Delete that line, and run the evaluation again."
            ) from None


def _line(row: BaseModel) -> str:
    # Not pydantic's own JSON, which refuses the half of a surrogate pair that a model can emit.
    return json.dumps({name: value for name, value in row if value is not None}) + "\n"
