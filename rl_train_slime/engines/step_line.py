"""The line that the console shows for a training step, on every engine."""

from collections.abc import Mapping
from typing import Any

from rl_train_slime.progress import duration
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards.catalogue import MODEL_REWARD

STATUSES = {"status/passed": "passed", "status/no_answer": "no answer"}


def step_line(recipe: Recipe, row: Mapping[str, Any], seconds_left: float) -> str:
    """`row` is one of metrics.jsonl. Only its `step` is required."""
    known = {name: value for name, value in row.items() if value is not None}
    parts = [f"step {row['step']}/{recipe.steps}"]
    parts.append(f"reward {known['reward']:+.3f}" if "reward" in known else "reward none")
    parts += [f"{name} {value:+.2f}" for name, value in known.items() if name.startswith("reward/")]
    if recipe.reward != MODEL_REWARD:  # A reward model gives neither status.
        parts += [f"{label} {known[name]:4.0%}" for name, label in STATUSES.items() if name in known]
    if (spread := known.get("fitness_spread")) is not None:
        parts.append(f"spread {spread:.3g}" if spread else "all members alike, no update")
    seconds = known.get("seconds", known.get("rollout_seconds", 0) + known.get("train_seconds", 0))
    took = f"{duration(seconds)}, " if seconds else ""
    return "  ".join([*parts, f"{took}about {duration(seconds_left)} left"])
