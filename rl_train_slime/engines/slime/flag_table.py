"""The flags that slime's parser knows. slime itself ignores a flag that it does not know."""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_train_slime.errors import did_you_mean
from rl_train_slime.recipes.schema import FlagValue

RECORDED = Path(__file__).with_name("flag_table.jsonl")
NUMBER_TYPES = {"int": int, "float": float}


@dataclass(frozen=True)
class Flag:
    value: FlagValue
    """False leaves the flag out."""
    source: str | None = None
    """What decides it. Users may pass their own value only for a flag that nothing decides."""


@dataclass(frozen=True)
class FlagSpec:
    names: list[str]
    nargs: int | str = 1
    type: str | None = None
    choices: list[str] | None = None


FlagTable = Mapping[str, FlagSpec]


def table_of(entries: Iterable[Mapping[str, Any]]) -> FlagTable:
    specs = [FlagSpec(**entry) for entry in entries]
    return {name: spec for spec in specs for name in spec.names}


@functools.cache
def recorded_table() -> FlagTable:
    return table_of(map(json.loads, RECORDED.read_text(encoding="utf-8").splitlines()))


def words(value: FlagValue) -> list[str]:
    """What follows the flag on the command line."""
    if isinstance(value, bool):
        return []
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


def render(flags: Mapping[str, FlagValue]) -> list[str]:
    argv = []
    for name, value in flags.items():
        given = words(value)
        if len(given) == 1 and given[0].startswith("-"):
            argv.append(f"--{name}={given[0]}")  # On its own, argparse would read the value as another flag.
        elif value is not False:
            argv += [f"--{name}", *given]
    return argv


def flag_problems(flags: Mapping[str, FlagValue], table: FlagTable) -> list[str]:
    problems = []
    for name, value in flags.items():
        if name not in table:
            problems.append(f"slime has no flag --{name}, and would ignore it. {did_you_mean(name, table)}")
        elif value is not False and (fault := _value_fault(words(value), table[name])):
            problems.append(f"slime's --{name} {fault}.")
    return problems


def _value_fault(given: list[str], spec: FlagSpec) -> str | None:
    if spec.nargs == 0 and given:
        return "takes no value: set it to true or false"
    if isinstance(spec.nargs, int) and len(given) != spec.nargs:
        return f"takes {spec.nargs} value(s), but got {len(given)}"
    if (spec.nargs == "+" and not given) or (spec.nargs == "?" and len(given) > 1):
        return f"cannot take {len(given)} values"
    for word in given:
        if len(given) > 1 and word.startswith("--"):
            return f"cannot take '{word}', which slime would read as another flag"
        if spec.choices and word not in spec.choices:
            return f"must be one of {', '.join(spec.choices)}, not '{word}'"
        try:
            NUMBER_TYPES.get(spec.type or "", str)(word)
        except ValueError:
            return f"takes {'a whole number' if spec.type == 'int' else 'a number'}, not '{word}'"
    return None
