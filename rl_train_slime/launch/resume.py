"""May this launch use that run directory?"""

import contextlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from rl_train_slime.data.rows import Row
from rl_train_slime.engines.saves import last_whole
from rl_train_slime.errors import UserError, refuse_if_any
from rl_train_slime.files import folder_lock
from rl_train_slime.launch.planning import saves
from rl_train_slime.models.reward_model import DEFAULT_PATH
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.loader import differences
from rl_train_slime.rewards.mix import parts_of
from rl_train_slime.runs import RunDir, Split

# These change how long or where a run goes on, not what it learns. The data is compared by content.
MAY_CHANGE = (
    *("name", "description", "run.dir", "run.wandb_project", "data.train", "data.eval"),
    *("train.steps", "train.total_prompts", "train.saves", "train.save_every", "eval.times", "eval.every"),
    *("ray.*", "env.*", "gpus.memory_share", "gpus.nvls", "parallel.tokens_per_gpu", "local.device", "sandbox.backend"),
    *("gpus.rollout", "gpus.per_engine", "slime.recompute-*", "slime.log-probs-*", "slime.*timeout*", "slime.save-hf"),
    *("slime.sglang-*", "slime.*wandb*", "slime.rollout-external-engine-addrs"),
    *("data.skip_bad_rows", "data.audit_rows"),
    *("sandbox.workers", "sandbox.max_fault_rate", "sandbox.outage_seconds", "gpus.reward"),
    *("run.restarts", "run.saved_prompts", "eval.saved_prompts", "train.keep_checkpoints", "slurm.*", "gpus.*node*"),
)


def resume_step(recipe: Recipe, data: Mapping[Split, list[Row]]) -> int:
    """The step after which the run goes on, or 0 for a new run."""
    run = RunDir(recipe.run_dir)
    if not run.recipe_file.exists():
        ours = (run.checkpoints, run.model, run.data_file("train").parent, run.metrics_file, run.summary_file)
        if taken := [path.name for path in ours if path.exists()]:
            raise UserError(f"{run.path} is not one of our runs, but holds {', '.join(taken)}. Choose another run.dir.")
        return 0
    stored = run.read_recipe()
    found = saves(stored.model_copy(update={"run": recipe.run}))
    step = whole.step if (whole := last_whole(found)) else 0
    if stored.is_rehearsal != recipe.is_rehearsal and (step or run.metrics()):
        held = (
            "a rehearsal. Delete it, or choose another run.dir"
            if stored.is_rehearsal
            else "a real run. Leave run.dir out"
        )
        raise UserError(f"{run.path} holds {held}.")
    if step == 0 and run.summary_file.exists():
        raise UserError(f"{run.path} has finished, and its checkpoints are gone. Choose another run.dir.")
    if step == 0 and found and found[-1].step > stored.save_every:
        # A kill tears only the save that it interrupts, so this is something else, and days of work are at stake.
        flaws = [f"{save.folder.name}: {save.flaw()}." for save in found]
        refuse_if_any(f"{run.checkpoints} has no whole checkpoint. Repair one, or choose another run.dir:", flaws)
    if step == 0:
        return 0
    changes = [
        f"{key} was {old!r}, and is now {new!r}."
        for key, (old, new) in differences(stored, recipe).items()
        if not any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE) and _meaning(key, old) != _meaning(key, new)
    ]
    changes += [
        f"data.{split} has other rows than {run.data_file(split)}."
        for split, rows in data.items()
        if run.data_file(split).exists() and run.rows(split) != rows
    ]
    if step > recipe.steps:
        changes.append(f"It has already trained {step} steps, more than this recipe's {recipe.steps}.")
    refuse_if_any(f"{run.path} holds a different run. Choose another run.dir, or undo the changes:", changes)
    return step


def _meaning(key: str, value: Any) -> Any:
    if key == "model.reward":
        return value or DEFAULT_PATH
    return list(parts_of(value).items()) if key in ("reward", "eval.reward") and value else value


def locked(run: RunDir) -> contextlib.AbstractContextManager[int]:
    return folder_lock(run.path, f"Another launch is using {run.path}. Stop it, or choose another run.dir.")
