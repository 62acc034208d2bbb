"""Small model-written problems. The two splits share no family of problems."""

import json
from pathlib import Path
from typing import Any

from rl_train_slime.errors import UserError, did_you_mean

PREFIX = "bundled:"
SOURCES = ("bundled:train", "bundled:eval")


def bundled_rows(source: str, *, as_asserts: bool) -> list[dict[str, Any]]:
    """Rows whose label is a pytest file, or a script of plain asserts."""
    if source not in SOURCES:
        raise UserError(f"There is no data named '{source}'. {did_you_mean(source, SOURCES)}")
    path = Path(__file__).parent / "problems" / f"{source.removeprefix(PREFIX)}.jsonl"
    return [
        {
            "prompt": problem["prompt"],
            "label": "\n".join(problem["asserts"]) if as_asserts else _pytest_file(problem),
            "metadata": {key: problem[key] for key in ("id", "family", "reference")},
        }
        for problem in map(json.loads, path.read_text(encoding="utf-8").splitlines())
    ]


def _pytest_file(problem: dict[str, Any]) -> str:
    function = problem["id"].rpartition("/")[2]
    tests = (f"def test_{number}():\n    {line}\n" for number, line in enumerate(problem["asserts"]))
    return "\n\n".join([f"from solution import {function}\n", *tests])
