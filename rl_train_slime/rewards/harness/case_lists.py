"""Reads a label that lists inputs and their outputs, in the layouts of the public data sets."""

import ast
import json
import re
import sys
from dataclasses import dataclass
from typing import Any

_COLUMNS = (("inputs", "outputs"), ("stdin", "stdout"), ("input", "output"))
_START = re.compile(r"""\s*(?:\[\s*)?\{\s*["']\w+["']\s*:""")


@dataclass(frozen=True)
class Cases:
    inputs: list[Any]
    outputs: list[Any]
    function: str | None
    """The name to call, where the cases are arguments and results."""


def looks_like_cases(label: str) -> bool:
    """No file of tests starts with a dictionary."""
    return bool(_START.match(label))


def read_json(text: str) -> Any:
    """With integers of any length."""
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        return json.loads(text)
    finally:
        sys.set_int_max_str_digits(limit)


def read_cases(label: str) -> Cases:
    try:
        table = read_json(label)
    except ValueError:
        table = ast.literal_eval(label.strip())  # KodCode stores them as Python prints them.
    if isinstance(table, list):
        pairs = [_columns(row) for row in table]
        cases = Cases([_unwrap(a, "stdin") for a, _ in pairs], [_unwrap(b, "stdout") for _, b in pairs], None)
    else:
        cases = Cases(*_columns(table), table.get("fn_name") or None)
    if not isinstance(cases.inputs, list) or not isinstance(cases.outputs, list):
        raise TypeError("its inputs and outputs are not lists")
    if not cases.inputs or len(cases.inputs) != len(cases.outputs):
        raise ValueError(f"it has {len(cases.inputs)} inputs and {len(cases.outputs)} outputs")
    if cases.function is not None and not str(cases.function).isidentifier():
        raise ValueError("its fn_name is not a name")
    return cases


def _columns(table: Any) -> tuple[Any, Any]:
    for given, expected in _COLUMNS:
        if isinstance(table, dict) and given in table and expected in table:
            return table[given], table[expected]
    raise TypeError("it has neither `inputs` and `outputs` nor `stdin` and `stdout`")


def _unwrap(value: Any, key: str) -> Any:
    return value[key] if isinstance(value, dict) and key in value else value
