"""`rl-train eval`: checks all that it can, then gets the answers, grades them and sums them up."""

import contextlib
import importlib.util
import os
import shlex
from functools import partial
from pathlib import Path
from typing import Any

from rl_train_slime.checkpoints.run_settings import run_of, settings_of
from rl_train_slime.data.outputs import check_apart
from rl_train_slime.data.reading import is_pipe
from rl_train_slime.data.spool import Spool
from rl_train_slime.errors import UserError, printable
from rl_train_slime.evaluator.answering import FromFile, FromModel
from rl_train_slime.evaluator.benchmarks import find_benchmark
from rl_train_slime.evaluator.benchmarks.contract import Benchmark
from rl_train_slime.evaluator.benchmarks.prepared import PREPARED, PREPARED_ANSWERED, PREPARED_VERBATIM
from rl_train_slime.evaluator.directory import JUDGE, REWARD_SOURCE, RUN, EvalDir
from rl_train_slime.evaluator.grading import grade
from rl_train_slime.evaluator.options import Options
from rl_train_slime.evaluator.problems import Problems, digest_of
from rl_train_slime.evaluator.run_settings import arguments_added, folder_of, with_run_settings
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
    folder = EvalDir(options.out)
    folder.check_usable()
    given = [Path(path) for path in (options.samples, file) if path]
    check_apart([folder.answers.path, folder.verdicts.path, folder.scores.path], given, lambda _: False)
    kept = folder.settings_to_keep()
    options, from_run, notes = _with_run(options, benchmark, file, kept)
    recipe = grading_recipe(options.reward or "kodcode", [*benchmark.settings, *options.grading_overrides])
    with Spool(options.out) as spool:
        problems = _read_problems(options, benchmark, file, spool, kept.get("problems"))
        recipe = recipe.model_copy(update={"reward": _reward_for(problems, options.reward, recipe.sandbox.backend)})
        source = (
            FromFile(options.samples, options, problems)
            if options.samples
            else FromModel(options, options.sampling(recipe.model.thinking), problems)
        )
        grader = _checked_grader(recipe)
        settings = _settings(options, problems, recipe) | grader | source.settings | from_run
        with folder.locked():
            try:
                history = folder.begin(settings, len(problems.tasks))
                collected = source.collect(folder.answers)
                collected.notes += history + notes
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


def _with_run(
    options: Options, benchmark: Benchmark, file: str | None, kept: dict[str, Any]
) -> tuple[Options, dict[str, str], list[str]]:
    """The options with the settings of the run that --model is of, what eval.json records of that, and notes."""
    if not (options.model and settings_of(model := folder_of(options.model))):
        return options, {}, []
    used = with_run_settings(options, model, benchmark, file)
    added = shlex.join(arguments_added(options, used))
    if kept and RUN not in kept:  # An earlier release began it, and its answers must stay of one kind.
        note = f"These answers were begun without the run's {added}. To use that, choose another --out."
        return options, {}, [note] if added else []
    note = f"The run's settings were used. Give a baseline the same: {added}"
    run = run_of(model)
    return used, {RUN: str(run.path if run else model)}, [note] if added else []


def _read_problems(
    options: Options, benchmark: Benchmark, file: str | None, spool: Spool, kept_digest: str | None
) -> Problems:
    read = partial(Problems, file=file, selection=options.selection, spool=spool, reward=options.reward)
    if benchmark is not PREPARED:
        return read(benchmark)
    if kept_digest:  # An earlier release may have begun it, with prompts that are now read otherwise or refused.
        with contextlib.suppress(UserError):
            if not is_pipe(Path(file or "")) and (problems := read(PREPARED_VERBATIM)).digest() == kept_digest:
                return problems
    return read(PREPARED_ANSWERED if options.samples else PREPARED)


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
