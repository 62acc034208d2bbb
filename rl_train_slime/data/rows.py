"""Read JSONL training data strictly, since slime skips bad lines and crashes late on odd columns."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_train_slime.data import bundled
from rl_train_slime.errors import UserError, refuse_if_any

MAX_LINE_CHARACTERS = 64 << 20
MAX_REPORTED_LINES = 5
NOT_TEXT = {b"PK\x03\x04": "a zip archive", b"\x1f\x8b": "a gzip file", b"PAR1": "a parquet file"}


@dataclass(frozen=True)
class Row:
    prompt: list[dict[str, str]]
    label: str
    metadata: dict[str, Any]


def read_rows(source: str, *, as_asserts: bool = False, system_prompt: str | None = None) -> list[Row]:
    """Every row of a JSONL file or of the bundled problems, with its prompt as chat messages."""
    if source.startswith(bundled.PREFIX):
        return [_row(record, system_prompt) for record in bundled.bundled_rows(source, as_asserts=as_asserts)]
    path = Path(source).expanduser()
    rows, faults = [], []
    for number, line in _lines(path):
        try:
            rows.append(_row(_record(line), system_prompt))
        except ValueError as error:
            faults.append(f"line {number}: {error}")
            if len(faults) == MAX_REPORTED_LINES:
                break
    refuse_if_any(f"{path} has bad rows. Fix or remove them:", faults)
    if not rows:
        raise UserError(f"{path} has no rows.")
    return rows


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


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object ({error.msg}, column {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object; JSONL has one object on each line")
    return record


def _row(record: dict[str, Any], system_prompt: str | None) -> Row:
    for column in ("prompt", "label"):
        if column not in record:
            raise ValueError(f"no '{column}' column; it has {', '.join(map(repr, record)) or 'none'}")
    messages = _messages(record["prompt"])
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return Row(messages, _label(record["label"]), _metadata(record))


def _messages(prompt: Any) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ValueError("'prompt' must be text, or a list of messages with a role and text content")
    if not any(message["content"].strip() for message in messages):
        raise ValueError("'prompt' is empty")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _label(label: Any) -> str:
    if label is None or label in ([], {}) or not str(label).strip():
        raise ValueError("'label' is empty")
    return label if isinstance(label, str) else json.dumps(label)


def _metadata(record: dict[str, Any]) -> dict[str, Any]:
    """slime needs a dict here, so a scalar and the row's id columns are moved into one."""
    given = record.get("metadata")
    identifiers = {key: value for key, value in record.items() if key == "id" or key.endswith("_id")}
    if isinstance(given, dict):
        return identifiers | given
    return identifiers if given is None else identifiers | {"value": given}
