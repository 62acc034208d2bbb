"""`rl-train eval`: checks all that it can, then gets the answers, grades them and sums them up."""

import contextlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from rl_train_slime.data.spool import Spool
from rl_train_slime.errors import UserError, printable
from rl_train_slime.evaluator.answering import FromFile, FromModel
from rl_train_slime.evaluator.benchmarks import find_benchmark
from rl_train_slime.evaluator.directory import JUDGE, REWARD_SOURCE, EvalDir
from rl_train_slime.evaluator.grading import grade
from rl_train_slime.evaluator.options import Options
from rl_train_slime.evaluator.problems import Problems, digest_of
from rl_train_slime.evaluator.summary import Summary
from rl_train_slime.files import write_json
from rl_train_slime.progress import say
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import check_ready
from rl_train_slime.rewards.catalogue import JUDGED_REWARD, refusal_on_wasm
from rl_train_slime.rewards.mix import parts_of
from rl_train_slime.rewards.truthful.judge import Judge
from rl_train_slime.sandbox import WASM
from rl_train_slime.scoring.settings import grading_recipe


def evaluate(options: Options) -> Summary:
    benchmark, file = find_benchmark(options.benchmark, options.file)
    options.check(benchmark)
    recipe = grading_recipe(options.reward or "kodcode", [*benchmark.settings, *options.overrides])
    folder = EvalDir(options.out)
    folder.check_usable()
    with Spool(options.out) as spool:
        problems = Problems(benchmark, file, options.selection, spool, options.reward)
        recipe = recipe.model_copy(update={"reward": _reward_for(problems, options.reward, recipe.sandbox.backend)})
        source = (
            FromFile(options.samples, options, problems)
            if options.samples
            else FromModel(options, options.sampling(recipe.model.thinking), problems)
        )
        grader = _checked_grader(recipe)
        settings = _settings(options, problems, recipe) | grader | source.settings
        with folder.locked():
            try:
                history = folder.begin(settings, len(problems.tasks))
                collected = source.collect(folder.answers)
                collected.notes += history
                verdicts = grade(collected.samples, problems, recipe, folder.verdicts)
                summary = Summary(problems, collected, verdicts, options.ks, settings)
                folder.scores.replace(summary.scores)
                write_json(folder.summary_file, summary.as_json())
            except (KeyboardInterrupt, SystemExit):
                say(f"Stopped. The same command goes on from what is in {folder.path}.")
                raise
            except OSError as error:
                raise UserError(
                    f"{folder.path} cannot be written: {error.strerror}. Mend that, and the same command goes on."
                ) from None
    say(f"Wrote {folder.summary_file}.")
    return summary


def _reward_for(problems: Problems, chosen: str | None, backend: str) -> str:
    reward = chosen or problems.reward()
    if backend != WASM or reward == "stdio":  # Its labels can take gigabytes.
        return reward
    if not chosen and problems.benchmark.reward == "kodcode":
        reward = "oci"  # It calls these benchmarks' plain test functions without pytest, and passes the same answers.
    for task_id in problems.tasks:
        if refusal := refusal_on_wasm(reward, problems.label(task_id)):
            remedy = "Choose another sandbox.backend, or --reward oci if its tests are functions of plain asserts."
            raise UserError(printable(f"{task_id}: {refusal}. {remedy}"))
    return reward


def _checked_grader(recipe: Recipe) -> dict[str, Any]:
    """Raises UserError if it cannot work. Gives the settings that only a server can tell."""
    environment = os.environ | recipe.reward_variables
    if recipe.reward != JUDGED_REWARD:
        check_ready(recipe.reward, recipe.sandbox.limits, environment)
        return {}
    with contextlib.closing(Judge(environment)) as judge:
        judge.check_ready()
        return {JUDGE: judge.model()}


def _settings(options: Options, problems: Problems, recipe: Recipe) -> dict[str, Any]:
    """Those that can change a verdict, whatever gave the answers."""
    selection = options.selection
    return {
        "benchmark": problems.benchmark.name,
        "problems": problems.digest(),
        "since": selection.since and str(selection.since),
        "until": selection.until and str(selection.until),
        "limit": selection.limit,
        "reward": recipe.reward,
        REWARD_SOURCE: _own_rewards_digest(recipe.reward),
        "model.thinking": recipe.model.thinking,
        **{f"sandbox.{name}": value for name, value in vars(recipe.sandbox.limits).items()},
    }


def _own_rewards_digest(reward: str) -> str | None:
    """A user may have edited theirs since its verdicts were saved."""
    specs = (importlib.util.find_spec(part.partition(":")[0]) for part in parts_of(reward) if ":" in part)
    files = [Path(spec.origin) for spec in specs if spec and spec.origin and spec.has_location]
    return digest_of([file.read_bytes().hex() for file in files if file.is_file()]) if files else None
