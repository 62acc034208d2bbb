"""Refuse the overrides that a run would ignore."""

import json
from collections.abc import Mapping
from typing import Any

from rl_train_slime.errors import refuse_if_any
from rl_train_slime.progress import say
from rl_train_slime.recipes.keys import DEFAULTS, flatten
from rl_train_slime.recipes.schema import Recipe
from rl_train_slime.recipes.usage import unused_keys


def refuse_unused(
    recipe: Recipe, overrides: Mapping[str, Any], file: Mapping[str, Any], environment: Mapping[str, str]
) -> None:
    """`file` has the keys of the recipe's file. An unused key that is let through gets a note in the plan."""
    unused, problems = unused_keys(recipe), []
    for key, value in overrides.items():
        if not (reason := unused.get(key)) or _turns_off(key, value, file):
            continue
        message = f"{key} does nothing {reason.cause}. Remove it, or set {reason.remedy}."
        if reason.harmless:
            say(f"Warning: {message}")
        elif _stored_settings(recipe).get(key) != value and not _is_from_sbatch_script(overrides, environment):
            problems.append(message)
    refuse_if_any("This run would ignore some of its arguments:", problems)


def _turns_off(key: str, value: Any, file: Mapping[str, Any]) -> bool:
    """Whether it sets a key that is off by default to off, or puts the file's value back to the default."""
    return key in DEFAULTS and value == DEFAULTS[key] and (not value or file.get(key, value) != value)


def _stored_settings(recipe: Recipe) -> dict[str, Any]:
    """A run that was started with an unused override must resume with the same command."""
    try:
        return flatten(json.loads((recipe.run_dir / "recipe.json").read_bytes()))
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}  # The preflight reports a damaged file.


def _is_from_sbatch_script(overrides: Mapping[str, Any], environment: Mapping[str, str]) -> bool:
    """A script was checked when it was written, and one that an older version wrote must still run."""
    return "SLURM_JOB_ID" in environment and str(overrides.get("run.dir")).startswith("/")
