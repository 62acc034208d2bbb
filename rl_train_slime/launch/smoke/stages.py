"""Take a launch through every stage of a long run, and judge each."""

import contextlib
import random
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace as with_fields
from pathlib import Path

from rich.filesize import decimal

from rl_train_slime.checkpoints.export import export_model
from rl_train_slime.engines.saves import last_whole
from rl_train_slime.engines.slime.plan import obstacle_to_resuming
from rl_train_slime.errors import UserError
from rl_train_slime.files import folder_bytes
from rl_train_slime.launch.engine_table import engine_of
from rl_train_slime.launch.launcher import Launch
from rl_train_slime.launch.planning import saves
from rl_train_slime.launch.smoke.bug_report import write_bug_report
from rl_train_slime.launch.smoke.measurements import MemoryWatch, describe_pace
from rl_train_slime.launch.soundness import check_soundness
from rl_train_slime.launch.supervision import STOP_STATUSES
from rl_train_slime.progress import duration
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.loader import replace
from rl_train_slime.recipes.schema import SMOKE_SUFFIX
from rl_train_slime.runs import RunDir, smoke_folder

STEPS, STOP_AFTER = 3, 2
HELD_OUT_ROWS = 8
STAGES = ("check", "start", "train", "evaluate", "save", "stop", "resume", "export")

Prepare = Callable[[Recipe], contextlib.AbstractContextManager[Launch]]


def smoke_run(recipe: Recipe, prepare: Prepare, *, verbose: bool = False) -> int:
    """Return 0 if every stage passed. `prepare` checks a recipe, for the real launch or for a rehearsal."""
    short = shortened(recipe)
    trial = Trial(recipe, RunDir(short.run_dir), verbose)
    if trial.run.recipe_file.exists() and (trial.run.metrics() or not trial.run.read_recipe().is_smoke):
        raise UserError(f"{trial.run.path} already holds a run. Leave run.dir out, or choose a new folder for --smoke.")
    print(f"A smoke run in {trial.run.path}: {STOP_AFTER} steps, a stop, and a resume for one more.", flush=True)
    with contextlib.ExitStack() as stack:
        with trial.stage("check"):
            trial.accept(stack.enter_context(prepare(short)))
        if trial.launch:
            with MemoryWatch(uses_gpus=not trial.launch.recipe.is_rehearsal) as trial.memory:
                trial.go_through(trial.launch, trial.memory)
    print("", verdict := trial.describe(), sep="\n")
    report = write_bug_report(trial.run, short, verdict)
    print(f"For a bug report, attach {report}. It has the versions, the plan and the end of each log.")
    return trial.status or int(len(trial.passed) < len(STAGES))


def shortened(recipe: Recipe) -> Recipe:
    """Only the run's length changes, so that each step is as large as a real one."""
    changes = {
        "name": recipe.name + SMOKE_SUFFIX,
        "run.dir": smoke_folder(recipe),
        "run.restarts": 0,  # A restart would hide what went wrong.
        "train.steps": STEPS,
        "train.save_every": STOP_AFTER,
        "train.keep_checkpoints": 1,
        "train.warmup_steps": min(recipe.train.warmup_steps, 1),
        "train.decay_steps": recipe.train.decay_steps and 1,
        "eval.every": STOP_AFTER,
    }
    if "save-hf" in recipe.slime:  # Never over the real run's exports.
        changes["slime.save-hf"] = str(Path(str(changes["run.dir"])).expanduser().absolute() / "hf" / "{rollout_id}")
    return replace(recipe, changes)


class Trial:
    """What became of each stage. One that is neither passed nor failed was not reached."""

    def __init__(self, full: Recipe, run: RunDir, verbose: bool) -> None:
        self.full, self.run, self._verbose = full, run, verbose
        self.passed: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.launch: Launch | None = None
        self.memory: MemoryWatch | None = None
        self.status = self._held_out_rows = self._checkpoint_bytes = 0

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            self.failed[name] = str(error)
        except KeyboardInterrupt:
            self.failed[name], self.status = "It was interrupted.", 128 + signal.SIGINT
        except Exception:  # A fault of ours is what the bug report is for.
            self.failed[name] = traceback.format_exc().strip()

    def accept(self, launch: Launch) -> None:
        """Keep a checked launch, with only a few of its held-out rows."""
        data = dict(launch.data)
        if rows := data.get("eval"):
            self._held_out_rows = launch.rows_checked.get("eval", len(rows))
            data["eval"] = random.Random(0).sample(rows, min(HELD_OUT_ROWS, len(rows)))
        self.launch = with_fields(launch, data=data)
        self.passed["check"] = "The preflight found no problem."

    def go_through(self, launch: Launch, memory: MemoryWatch) -> None:
        first = with_fields(launch, recipe=replace(launch.recipe, {"train.steps": STOP_AFTER}))
        with self.stage("start"):
            self.status = first.train(verbose=self._verbose, summarise=False)
            self._judge_first_launch(first.recipe)
        if self.failed:
            return
        with self.stage("stop"):
            self.passed["stop"] = memory.require_freed(engine_of(launch.recipe).gpus_per_node(launch.recipe))
        if self.status:
            return
        with self.stage("resume"):
            self.passed["resume"] = self._resume(launch)
        if self.status in STOP_STATUSES:
            return
        with self.stage("export"):
            export_model(self.run.path, folder := self.run.path / "export", verify=True)
            self.passed["export"] = f"{decimal(folder_bytes(folder))} in {folder.name}/, equal to the checkpoint."

    def _judge_first_launch(self, recipe: Recipe) -> None:
        run, evaluations = self.run, self.run.evaluations()
        broke = self._stage_that_broke() if self.status else None
        if broke:
            self.failed[broke] = self._failure()
        if broke == "start":
            return
        self.passed["start"] = f"Up in {duration(run.seconds_in('starting', 'loading')[0])}."
        if broke != "train" and len(run.metrics()) == STOP_AFTER:
            with self.stage("train"):
                self.passed["train"] = check_soundness(run)
        if broke != "evaluate" and not recipe.data.eval:
            self.passed["evaluate"] = "Nothing to do, since data.eval is not set."
        elif broke != "evaluate" and evaluations:
            with self.stage("evaluate"):
                if not (last := evaluations[-1]).answers:
                    raise UserError(f"The grader failed on every held-out completion. See {run.log_file}")
                self.passed["evaluate"] = f"{last.answers} held-out completions graded at step {last.step}."
        if broke != "save" and (save := last_whole(saves(recipe))):
            self._checkpoint_bytes = sum(map(folder_bytes, save.paths))
            self.passed["save"] = f"Step {save.step} is complete, in {decimal(self._checkpoint_bytes)}."
        elif not broke:
            self.failed["save"] = f"{run.checkpoints} has no complete checkpoint."

    def _stage_that_broke(self) -> str:
        stages = {"starting": "start", "loading": "start", "evaluating": "evaluate", "saving": "save"}
        last = next(reversed(self.run.timeline()), {"activity": "starting"})["activity"]
        return "stop" if last == "finishing" else stages.get(last, "train")

    def _failure(self) -> str:
        if self.status in STOP_STATUSES:
            return "It was interrupted."
        return f"The launch ended with status {self.status}. The cause is above, and ends {self.run.log_file.name}."

    def _resume(self, launch: Launch) -> str:
        if launch.recipe.engine == "slime" and (obstacle := obstacle_to_resuming(launch.recipe)):
            raise UserError(f"The run cannot be resumed, because {obstacle}.")
        before, started = self.run.metrics(), time.monotonic()
        self.status = launch.train(verbose=self._verbose, summarise=False)
        if self.status:
            raise UserError(self._failure())
        if self.run.metrics()[:STOP_AFTER] != before:
            raise UserError(f"It trained the first {STOP_AFTER} steps again, and did not go on from their checkpoint.")
        check_soundness(self.run)
        took = duration(time.monotonic() - started)
        return f"Went on from step {STOP_AFTER}, and trained step {STEPS}, in {took}."

    def describe(self) -> str:
        lines = [f"  {name:10}{self._outcome(name)}".replace("\n", "\n    ") for name in STAGES]
        if self.memory:
            lines += self.memory.describe()
        if self.launch and "train" in self.passed:
            lines += describe_pace(self.full, self.launch, self._held_out_rows, self._checkpoint_bytes)
            lines += self.launch.caveats
            lines.append(f"The smoke run's {decimal(folder_bytes(self.run.path))} in {self.run.path} are not needed.")
        heading = "The smoke run passed." if len(self.passed) == len(STAGES) else "The smoke run FAILED."
        return "\n".join([heading, *lines])

    def _outcome(self, name: str) -> str:
        if name in self.failed:
            return f"FAILED  {self.failed[name]}"
        return f"passed  {self.passed[name]}" if name in self.passed else "not reached"
