"""The settings of a training run that `eval --model` takes over, since its score would change without them."""

import os
from dataclasses import replace
from pathlib import Path

from rl_train_slime.errors import UserError
from rl_train_slime.evaluator.benchmarks.contract import Benchmark
from rl_train_slime.evaluator.options import MAX_TOKENS, SYSTEM_PROMPT, TEMPLATE_OPTIONS, THINKING, Options
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.keys import flatten
from rl_train_slime.rewards.catalogue import MODEL_REWARD
from rl_train_slime.rewards.mix import is_mix
from rl_train_slime.runs import RunDir

_LIMITS = ("sandbox.cpu_seconds", "sandbox.memory_mb")


def run_of(model: str) -> RunDir | None:
    """The run, if `model` is its directory, its model folder, its checkpoints folder or one checkpoint."""
    given = Path(os.path.expanduser(model))  # noqa: PTH111 (never raises)
    if not os.path.isdir(given):  # noqa: PTH112 (never raises)
        return None
    # A link may lead into a run, or a run's checkpoints may be a link to another disk.
    for folder in (given.resolve(), given.absolute()):
        for run in map(RunDir, (folder, *folder.parents)):
            is_part = folder in (run.path, run.model) or folder.is_relative_to(run.checkpoints)
            if is_part and run.recipe_file.is_file():
                return run
    return None


def prompting_overrides(recipe: Recipe) -> list[str]:
    """KEY=VALUE for each setting that says how the run's model is prompted and how its replies are read."""
    settings = flatten(recipe.model_dump())
    return [f"{key}={settings[key]}" for key in (SYSTEM_PROMPT, TEMPLATE_OPTIONS, THINKING) if settings.get(key)]


def with_run_settings(options: Options, run: RunDir, benchmark: Benchmark, file: str | None) -> Options:
    """The options, with the run's settings wherever the user gave none."""
    recipe = run.read_recipe()
    overrides, reward, max_tokens = prompting_overrides(recipe), options.reward, options.max_tokens
    if not max_tokens and (recipe.model.thinking or recipe.rollout.max_tokens > MAX_TOKENS):
        max_tokens = max(MAX_TOKENS, recipe.rollout.max_tokens)
    if benchmark.reward is None and file and _is_own_data(Path(file), run, recipe):
        changed = flatten(recipe.model_dump(exclude_defaults=True))
        overrides += [f"{key}={changed[key]}" for key in _LIMITS if key in changed]
        reward = reward or _reward_of(recipe)
    unset = [each for each in overrides if each.partition("=")[0] not in options.keys]
    return replace(options, overrides=[*unset, *options.overrides], reward=reward, max_tokens=max_tokens)


def arguments_added(given: Options, used: Options) -> list[str]:
    """The command-line arguments that make `used` of `given`."""
    arguments = [each for each in used.overrides if each not in given.overrides]
    arguments += ["--max-tokens", str(used.max_tokens)] if used.max_tokens != given.max_tokens else []
    return arguments + (["--reward", str(used.reward)] if used.reward != given.reward else [])


def _is_own_data(file: Path, run: RunDir, recipe: Recipe) -> bool:
    sources = (recipe.data.train, recipe.data.eval, str(run.data_file("train")), str(run.data_file("eval")))
    paths = [Path(os.path.expanduser(source)).resolve() for source in sources if source]  # noqa: PTH111 (never raises)
    return file.exists() and any(file.resolve() in (path, path.parent) for path in paths)


def _reward_of(recipe: Recipe) -> str | None:
    """None if the run's reward does not say whether an answer is right, so that the labels decide."""
    reward = recipe.eval_reward
    if reward == MODEL_REWARD or is_mix(reward):
        return None
    if ":" in reward:  # A file in a model's folder must not choose what code runs here.
        raise UserError(f"The run graded these problems with a function of its own. Add --reward {reward}.")
    return reward
