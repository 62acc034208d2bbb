"""Read training data strictly, since slime skips bad lines and crashes late on odd columns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_train_slime.data import bundled
from rl_train_slime.data.reading import OnBadRow, Record, parse_table
from rl_train_slime.data.sides import Side, only

Messages = list[dict[str, str]]
LABEL_COLUMNS = ("label", "reward_model.ground_truth")
COLUMNS = ("prompt", *LABEL_COLUMNS)
_VERL_COLUMNS = ("data_source", "ability")


@dataclass(frozen=True)
class Row:
    prompt: Messages
    label: str
    metadata: dict[str, Any]


def read_rows(
    source: str,
    *,
    rewards: Sequence[str] = (),
    as_asserts: bool = False,
    system_prompt: str | None = None,
    side: Side | None = None,
    on_bad_row: OnBadRow = "",
) -> list[Row]:
    """Every row of a table or of the bundled problems. Of a zip or a folder, only the files of that side."""
    if source.startswith(bundled.PREFIX):
        problems = bundled.bundled_rows(source, rewards, as_asserts=as_asserts)
        return [row_of(Record(values, source, ""), system_prompt) for values in problems]
    path, choose = Path(source).expanduser(), only(side) if side else None
    return list(parse_table(path, COLUMNS, lambda record: row_of(record, system_prompt), on_bad_row, choose))


def row_of(record: Record, system_prompt: str | None = None) -> Row:
    messages = as_messages(prompt_of(record, "prompt"))
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return Row(messages, label_of(record, *LABEL_COLUMNS), metadata_of(record))


def prompt_of(record: Record, *names: str) -> str | Messages:
    given = record.with_messages(record.need(*names), names[0])
    if not isinstance(given, str | list):
        raise ValueError(_not_a_prompt(names[0]))
    prompt = given if isinstance(given, str) else [_message(each, names[0]) for each in given]
    text = "".join(message["content"] for message in as_messages(prompt))
    if not text.strip():
        raise ValueError(f"'{names[0]}' is empty")
    _check_encodable(text, names[0])
    return prompt


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def text_of(prompt: str | Messages, *, with_system: bool = True) -> str:
    return "\n\n".join(each["content"] for each in as_messages(prompt) if with_system or each["role"] != "system")


def label_of(record: Record, *names: str) -> str:
    label = record.need(*names)
    if isinstance(label, bytes):
        raise ValueError(f"'{names[0]}' has bytes that are not UTF-8 text")
    text = label if isinstance(label, str) else json.dumps(label, default=str)
    _check_encodable(text, names[0])
    return text


def metadata_of(record: Record) -> dict[str, Any]:
    """slime needs a dict here, so a scalar, the row's id columns and verl's own are moved into one."""
    named = {str(key).strip().lower(): value for key, value in record.values.items()}
    kept = ("id", "reference", *_VERL_COLUMNS)
    metadata = {key: value for key, value in named.items() if key in kept or key.endswith("_id")}
    for given in (record.mapping("extra_info"), record.mapping("metadata")):
        metadata |= given if isinstance(given, dict) else {} if given is None else {"value": given}
    # Parquet has dates and bytes, which must be the same after a resumed run has read its staged copy.
    return metadata if record.line else dict(json.loads(json.dumps(metadata, default=str)))


def _check_encodable(text: str, column: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"'{column}' has half of a surrogate pair, which is no character") from None


def _message(value: Any, column: str) -> dict[str, str]:
    match value:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": str(role), "content": list(parts)} if all(map(_is_text_part, parts)):
            return {"role": role, "content": "".join(part["text"] for part in parts)}
    raise ValueError(_not_a_prompt(column))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _not_a_prompt(column: str) -> str:
    return f"'{column}' must be text, or a list of messages with a role and text content"
