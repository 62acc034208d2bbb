"""Small model-written problems, in the form that a reward needs. The two splits share no family of problems."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_train_slime.data.bundled_sums import FORMS, sum_rows
from rl_train_slime.errors import UserError, did_you_mean

PREFIX = "bundled:"
SOURCES = ("bundled:train", "bundled:eval")
_NEED_ASSERTS = frozenset({"oci", "acecode"})
_TAGS = {
    "acecode": " Reason between <reasoning> and </reasoning>, then put the code between <answer> and </answer>.",
    "coder1": " Think between <think> and </think>, then put a fenced block of code between <answer> and </answer>.",
}


def bundled_rows(source: str, rewards: Sequence[str] = (), *, as_asserts: bool = False) -> list[dict[str, Any]]:
    """A programming problem's label is a pytest file, unless it is asked or needed as a script of plain asserts."""
    if source not in SOURCES:
        raise UserError(f"There is no data named '{source}'. {did_you_mean(source, SOURCES)}")
    split = source.removeprefix(PREFIX)
    if reward := next(filter(FORMS.__contains__, rewards), None):
        return sum_rows(reward, held_out=split == "eval")
    as_asserts = as_asserts or not _NEED_ASSERTS.isdisjoint(rewards)
    tags = next(filter(None, map(_TAGS.get, rewards)), "")
    path = Path(__file__).parent / "problems" / f"{split}.jsonl"
    return [
        {
            "prompt": problem["prompt"] + tags,
            "label": "\n".join(problem["asserts"]) if as_asserts else _pytest_file(problem),
            "metadata": {key: problem[key] for key in ("id", "family", "reference")},
        }
        for problem in map(json.loads, path.read_text(encoding="utf-8").splitlines())
    ]


def _pytest_file(problem: dict[str, Any]) -> str:
    function = problem["id"].rpartition("/")[2]
    tests = (f"def test_{number}():\n    {line}\n" for number, line in enumerate(problem["asserts"]))
    return "\n\n".join([f"from solution import {function}\n", *tests])
