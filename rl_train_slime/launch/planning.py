"""Plan a recipe on its engine, and find what is wrong with it on any machine."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence

from rl_train_slime.checkpoints.locations import unmerged_adapter_problems
from rl_train_slime.checkpoints.mending import find_usable_model, flaws_of
from rl_train_slime.engines.plan import Plan
from rl_train_slime.engines.saves import Save, last_whole
from rl_train_slime.engines.slime.checkouts import checkout_problems
from rl_train_slime.engines.slime.flag_table import flag_problems, recorded_table
from rl_train_slime.errors import refuse_if_any
from rl_train_slime.launch import reward_server
from rl_train_slime.launch.engine_table import engine_of
from rl_train_slime.launch.missing_inputs import missing_inputs
from rl_train_slime.models.source import ModelSource
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.hardware import Slurm
from rl_train_slime.recipes.loader import non_defaults
from rl_train_slime.recipes.usage import unused_keys
from rl_train_slime.runs import RunDir

WIDEST_GSPO_CLIP = 0.05
# With these, slime compares the policy with something other than its own weights before the step.
OTHER_RATIO_FLAGS = ("use-rollout-logprobs", "keep-old-actor", "custom-loss-function-path")


def dry_run(recipe: Recipe) -> Plan:
    """The plan, once it has passed every check that needs neither the data nor the hardware."""
    model = find_usable_model(recipe.model.path)
    # The table answers at once and slime's parser takes many seconds, so the parser only gets the last word.
    doubted = flag_problems(recipe.slime, recorded_table()) and not checkout_problems()
    refuse_if_any(
        "This recipe cannot run:", plan_problems(recipe, model, parser_python=sys.executable if doubted else None)
    )
    return make_plan(recipe, model, sys.executable, more_notes=missing_inputs(recipe))


def make_plan(recipe: Recipe, model: ModelSource, python: str, *, more_notes: Sequence[str] = ()) -> Plan:
    plan = engine_of(recipe).make_plan(recipe, model, python)
    notes = [*plan.notes, *recipe_notes(recipe), *more_notes]
    if recipe.slurm != Slurm() and "SLURM_JOB_ID" not in os.environ:
        notes.append("The slurm keys do nothing here. rl-train plan --slurm writes an sbatch script with them.")
    if flaws := flaws_of(model):
        notes.append(f"A launch trains a corrected copy of the model, because {' and '.join(flaws)}.")
    return reward_server.with_server(plan.model_copy(update={"notes": notes}), recipe)


def recipe_notes(recipe: Recipe) -> list[str]:
    """Notes that hold on any machine."""
    train, notes = recipe.train, _unused_notes(recipe)
    if recipe.engine != "es" and train.optimizer_steps == 1 and not any(map(recipe.slime.get, OTHER_RATIO_FLAGS)):
        gspo = ", and GSPO takes the same steps as GRPO" if train.algorithm == "gspo" else ""
        notes.append(
            "With one optimizer step (train.optimizer_steps=1) every ratio is 1, so the clip range "
            f"(train.clip_low, train.clip_high) does nothing{gspo}."
        )
    elif train.algorithm == "gspo" and min(train.clip_low, train.clip_high) > WIDEST_GSPO_CLIP:
        notes.append("GSPO's ratios stay so near 1 that this range will clip nothing. Its paper has 3e-4 and 4e-4.")
    if train.warmup_steps >= recipe.steps:
        notes.append(f"The run ends within its warm-up: train.warmup_steps is {train.warmup_steps}.")
    prunes = recipe.steps > (train.keep_checkpoints or recipe.steps) * recipe.save_every
    if prunes and recipe.data.eval and recipe.save_every % recipe.eval_every:
        notes.append(
            f"Saves are every {recipe.save_every} steps and evaluations every {recipe.eval_every}. "
            "Only a checkpoint with an evaluation at its own step can be kept as the best."
        )
    return notes


def _unused_notes(recipe: Recipe) -> list[str]:
    unused, keys_by_cause = unused_keys(recipe), defaultdict(list)
    for key in non_defaults(recipe):
        if key in unused and not unused[key].harmless:
            keys_by_cause[unused[key].cause].append(key)
    return [f"Ignored {cause}: {', '.join(keys)}." for cause, keys in keys_by_cause.items()]


def saves(recipe: Recipe) -> list[Save]:
    """The run's checkpoints, whole or not, oldest first."""
    return engine_of(recipe).saves(recipe, RunDir(recipe.run_dir))


def saved_step(recipe: Recipe) -> int:
    save = last_whole(saves(recipe))
    return save.step if save else 0


def plan_problems(recipe: Recipe, model: ModelSource, *, parser_python: str | None = None) -> list[str]:
    """`parser_python` is an interpreter in which to ask slime's own parser, rather than the recorded table."""
    problems = reward_server.problems(recipe)
    if (unmerged := unmerged_adapter_problems(model.folder)) and not saved_step(recipe):
        problems += unmerged
    if recipe.answers_per_step % recipe.train.optimizer_steps:
        problems.append(
            f"train.optimizer_steps ({recipe.train.optimizer_steps}) must divide a step's {recipe.answers_per_step} "
            "answers (rollout.prompts x rollout.samples), or some would never be trained on."
        )
    return problems + engine_of(recipe).problems(recipe, model, parser_python)
