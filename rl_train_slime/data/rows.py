"""Read JSONL training data strictly, since slime skips bad lines and crashes late on odd columns."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_train_slime.data import bundled
from rl_train_slime.data.jsonl import parse_lines, parse_record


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
    return list(parse_lines(path, lambda line: _row(parse_record(line, ("prompt", "label")), system_prompt)))


def _row(record: dict[str, Any], system_prompt: str | None) -> Row:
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
