"""The settings of a training run that `eval --model` takes over, since its score would change without them."""

import os
from dataclasses import replace
from pathlib import Path

from rl_train_slime.checkpoints.run_settings import THINKING, TOKEN_LIMIT, prompting_overrides, run_of, settings_of
from rl_train_slime.errors import UserError
from rl_train_slime.evaluator.benchmarks.contract import Benchmark
from rl_train_slime.evaluator.options import MAX_TOKENS, Options
from rl_train_slime.models.source import fetch_description, find_model
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.keys import flatten
from rl_train_slime.rewards.catalogue import MODEL_REWARD
from rl_train_slime.rewards.mix import is_mix
from rl_train_slime.runs import RunDir

_LIMITS = ("sandbox.cpu_seconds", "sandbox.memory_mb")


def folder_of(model: str) -> Path:
    """The folder that `--model` names. Of a model on the hub, only the small files are fetched."""
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (never raises)
    return folder if folder.is_dir() else Path(fetch_description(find_model(model, "--model")).location)


def with_run_settings(options: Options, model: Path, benchmark: Benchmark, file: str | None) -> Options:
    """The options, with the settings of the model's run wherever the user gave none."""
    settings, run = settings_of(model), run_of(model)
    overrides, reward, max_tokens = prompting_overrides(settings), options.reward, options.max_tokens
    if not max_tokens and (limit := settings.get(TOKEN_LIMIT)) and (settings.get(THINKING) or limit > MAX_TOKENS):
        max_tokens = max(MAX_TOKENS, limit)
    if run and benchmark.reward is None and file and _is_own_data(Path(file), run, recipe := run.read_recipe()):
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
