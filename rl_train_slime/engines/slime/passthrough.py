"""Merge users' own slime flags into ours, refusing those that would spoil a run."""

from collections.abc import Mapping

from rl_train_slime.engines.slime.flag_table import Flag, FlagTable
from rl_train_slime.engines.slime.flag_values import value_problem
from rl_train_slime.engines.slime.flags import MODEL_CONFIG
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.schema import FlagValue
from rl_train_slime.runs import RunDir

TRAPS = {
    "micro-batch-size": "slime ignores it while batches are packed by tokens. Set parallel.tokens_per_gpu.",
    "num-epoch": "slime ignores it beside --num-rollout. Set train.steps.",
    "padded-vocab-size": "padding makes the trainer's probabilities differ from SGLang's.",
    "rope-scaling-factor": "slime never passes it to the model.",
    "rm-type": "slime ignores it beside a custom reward. Set reward.",
    "rm-url": "slime ignores it beside a custom reward. Set reward=coderm and export CODERM_URL.",
    "reward-key": "our rewards are numbers, not dicts.",
    "eval-reward-key": "our rewards are numbers, not dicts.",
    "finetune": "it would make a resumed run forget its step.",
    "ckpt-step": "a resumed run would load that step, and not its last.",
    "no-load-optim": "a resumed run would forget its optimizer and schedule.",
    "ckpt-format": "only torch_dist checkpoints can be checked, resumed and exported.",
    "save-retain-interval": "Megatron would delete the best checkpoint too. Set train.keep_checkpoints.",
    "start-rollout-id": "the step follows from the checkpoint in run.dir.",
    "disable-rollout-global-dataset": "slime would load no prompts.",
    "custom-config-path": "its values would replace flags after they have been checked. Pass them as flags.",
    "train-env-vars": "its values would show in the process list. Set env.NAME, or export a secret.",
    "eval-config": "it would replace the held-out data. Set data.eval and the eval keys.",
}


def merge(ours: Mapping[str, Flag], recipe: Recipe, table: FlagTable) -> tuple[dict[str, FlagValue], list[str]]:
    """The flags to pass, and what is wrong with the user's."""
    merged = {name: flag.value for name, flag in ours.items()}
    problems, passed = [], []
    for given, value in recipe.slime.items():
        spellings = table[given].names if given in table else [given]
        name = next((spelling for spelling in spellings if spelling in ours or spelling in TRAPS), given)
        if objection := _objection(name, value, ours.get(name), recipe):
            problems.append(f"slime.{given} is refused: {objection}")
        else:
            merged.pop(name, None)
            merged[given] = value
            passed.append(given)
    problems += _value_problems(passed, merged, recipe, table)
    # A false flag that slime does not know stays, so that the misspelling is reported.
    unknown = recipe.slime.keys() - table.keys()
    return {name: value for name, value in merged.items() if value is not False or name in unknown}, problems


def _value_problems(names: list[str], flags: Mapping[str, FlagValue], recipe: Recipe, table: FlagTable) -> list[str]:
    """Check the named flags' values, except those that a resumed run has been training with."""
    run = RunDir(recipe.run_dir)
    stored = run.read_recipe().slime if flags.get("load") and run.recipe_file.exists() else {}
    new = [name for name in names if name in table and stored.get(name) != flags[name]]
    problems = {name: value_problem(name, flags, table[name]) for name in new}
    return [f"slime.{name} is refused: {problem}" for name, problem in problems.items() if problem]


def _objection(name: str, value: FlagValue, ours: Flag | None, recipe: Recipe) -> str | None:
    if ours and ours.source:
        remedy = "" if ours.source == MODEL_CONFIG else " Set that key instead, so that the preflight can check it."
        return f"--{name} follows from {ours.source}.{remedy}"
    if value is False:
        return None if ours else "the plan has no such flag to remove. Look for a --no- or --disable- form of it."
    if name == "group-rm" and recipe.data.eval:
        return "slime asserts at the first evaluation. Leave it out, or turn evaluation off with data.eval=."
    if (name, value) == ("advantage-estimator", "ppo") and "megatron-config-path" not in recipe.slime:
        return "the critic would save over the actor. Set train.algorithm=ppo."
    return TRAPS.get(name)
