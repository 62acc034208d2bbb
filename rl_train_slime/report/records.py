"""Reads the files of a run that may still be writing them, or that was killed while it did."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from rl_train_slime.errors import UserError

MAX_FILE_MB = 256
Record = TypeVar("Record")


def read_text(path: Path) -> str:
    """Empty if there is no such file."""
    if not path.exists():
        return ""
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Move it away.")
    if path.stat().st_size > MAX_FILE_MB * 10**6:
        raise UserError(f"{path} is over the report's limit of {MAX_FILE_MB} MB a file. Report on a thinned copy.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return _json_object(text) if text.strip() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Repair or delete it.") from None


def read_records(path: Path, kind: TypeAdapter[Record], notes: list[str]) -> Iterator[Record]:
    """A last line that is cut short gets a note. Damage anywhere else is an error."""
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            yield kind.validate_python(_json_object(line))
        except ValidationError as error:
            first = error.errors()[0]
            raise _damaged(
                path,
                number,
                ": ".join([*map(str, first["loc"][:1]), first["msg"].lower().removeprefix("value error, ")]),
            ) from None
        except ValueError as error:
            if number < len(lines) or not line.startswith("{"):
                raise _damaged(path, number, error) from None
            notes.append(f"The last line of {path.name} is cut short, and is left out.")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _damaged(path: Path, line: int, cause: object) -> UserError:
    return UserError(f"Line {line} of {path} is damaged: {cause}. Repair or delete that line.")
