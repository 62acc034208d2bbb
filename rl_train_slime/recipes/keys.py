"""Recipes as flat `section.key` names, which is how users type them and how errors name them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from rl_train_slime.errors import UserError, did_you_mean
from rl_train_slime.recipes.schema import Recipe
from rl_train_slime.recipes.section import Section

OPEN_TABLES = ("slime", "env")


def _fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found |= _fields(field.annotation, f"{name}.")
        elif prefix or name not in OPEN_TABLES:
            found[prefix + name] = field
    return found


KEYS: dict[str, Any] = {key: field.annotation for key, field in _fields(Recipe).items()}
DEFAULTS = {key: field.default for key, field in _fields(Recipe).items() if not field.is_required()}


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        if isinstance(value, dict):
            flat |= {_spelling(f"{name}.{key}"): inner for key, inner in value.items()}
        else:
            flat[name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        if dot:
            tables.setdefault(section, {})[name] = value
        else:
            tables[key] = value
    return tables


def is_key(key: str) -> bool:
    section, _, name = key.partition(".")
    return key in KEYS or (section in OPEN_TABLES and bool(name))


def unknown_key(key: str) -> str:
    same_ending = [known for known in KEYS if known.endswith(f".{key}")]
    return f"Unknown key '{key}'. {did_you_mean(key, same_ending or KEYS)}"


def parse_override(override: str) -> tuple[str, Any]:
    """Read KEY=VALUE. The key's type decides how, so `run.dir=2024` stays text."""
    key, equals, text = override.partition("=")
    if key.startswith("-"):
        raise UserError(
            f"This command has no option {key}. Its options are under --help, such as --rehearse for a launch. "
            f"To pass a flag to slime, write slime.{key.lstrip('-')}=VALUE, or =true for a switch."
        )
    if not equals:
        raise UserError(f"Expected KEY=VALUE, such as train.steps=10, but got '{override}'.")
    key = _spelling(key)
    if key.startswith("slime."):
        return key, _flag_value(text)
    if key not in KEYS:
        return key, text
    if text == "":
        return key, None
    try:
        return key, TypeAdapter(KEYS[key]).validate_python(text)
    except ValidationError:
        if re.fullmatch(r"\d{1,9}(\.\d{1,9})?[eE]\+?\d{1,2}", text) and float(text).is_integer():
            return key, int(float(text))  # A large count, such as 1e10.
        # Validating the whole recipe reports it, with any other mistake. A number out of range stays a number.
        return key, int(text) if re.fullmatch(r"-?\d{1,18}", text) else text


def _spelling(key: str) -> str:
    section, _, name = key.partition(".")
    return f"slime.{name.lstrip('-').replace('_', '-')}" if section == "slime" and name else key


def _flag_value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, list) else text
