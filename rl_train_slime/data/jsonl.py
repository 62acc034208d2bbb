"""Reads JSONL a line at a time, and names the line and the cause of whatever is wrong with it."""

import codecs
import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from rl_train_slime.errors import UserError, refuse_if_any

MAX_LINE_CHARACTERS = 64 << 20
MAX_REPORTED_LINES = 5
NOT_TEXT = {b"PK\x03\x04": "a zip archive", b"\x1f\x8b": "a gzip file", b"PAR1": "a parquet file"}

T = TypeVar("T")


def parse_lines(path: Path, parse: Callable[[str], T]) -> Iterator[T]:
    """`parse` of each line that is not blank. The file is read once, so it may be a pipe.

    `parse` raises ValueError for a bad line. After one, the rest is read only to report a few more with it.
    """
    faults, empty = [], True
    for number, line in _lines(path):
        empty = False
        try:
            row = parse(line)
        except ValueError as error:
            faults.append(f"line {number}: {error}")
            if len(faults) == MAX_REPORTED_LINES or not path.is_file():  # A pipe's end may be hours away.
                break
        if not faults:
            yield row
    refuse_if_any(f"{path} has bad rows. Fix or remove them:", faults)
    if empty:
        raise UserError(f"{path} has no rows.")


def parse_record(line: str, required: Iterable[str]) -> dict[str, Any]:
    """Raises ValueError, with a cause that reads well after the line's number."""
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object ({error.msg}, column {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object; JSONL has one object on each line")
    for column in required:
        if column not in record:
            raise ValueError(f"no '{column}' column; it has {', '.join(map(repr, record)) or 'none'}")
    return record


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as raw:
            text = io.TextIOWrapper(raw, encoding=_encoding(path, raw.peek(4)))
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(f"{path}, line {number} is longer than {MAX_LINE_CHARACTERS:,} characters.")
                if line.strip():
                    yield number, line
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. It should be JSONL rows with a prompt and a label.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def _encoding(path: Path, start: bytes) -> str:
    for magic, kind in NOT_TEXT.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {kind}. Unpack or convert it to JSONL first.")
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
