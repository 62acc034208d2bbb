"""What the report knows of one run. Every file but one is optional, and so is every field but `step`."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter

from rl_train_slime.errors import UserError, some_of
from rl_train_slime.evaluation.gaming import steps_averaged
from rl_train_slime.evaluation.statistics import Evaluation
from rl_train_slime.recipes.keys import flatten
from rl_train_slime.report.records import read_object, read_records, read_text
from rl_train_slime.report.reward_kinds import RewardKind, kind_of
from rl_train_slime.report.text import counted, short_name, shown, without_logins
from rl_train_slime.runs import FORMAT_VERSION, RunDir, Split

# Anything larger has diverged, and its square would overflow.
LARGEST_VALUE = 1e100
MAX_STEP = 10**12
MAX_REASON_CHARACTERS = 1000
Series = dict[int, float | None]


class _Step(BaseModel):
    model_config = ConfigDict(extra="allow")
    step: Annotated[int, Field(ge=0, le=MAX_STEP)]
    reward: float | None = None


def _plausible(result: Evaluation) -> Evaluation:
    shares = (result.pass_rate, result.low, result.high, result.answered, result.pass_rate_when_answered)
    if not all(share is None or 0 <= share <= 1 for share in shares):
        raise ValueError("a rate is not between 0 and 1")
    if not all(abs(value) <= LARGEST_VALUE for value in asdict(result).values() if isinstance(value, int | float)):
        raise ValueError("a number is not finite")
    return result


_STEP = TypeAdapter(_Step)
_EVALUATION: TypeAdapter[Evaluation] = TypeAdapter(Annotated[Evaluation, AfterValidator(_plausible)])


@dataclass(frozen=True)
class Run:
    index: int
    label: str
    folder: RunDir
    settings: dict[str, Any]
    planned_steps: int | None
    steps: list[int]
    metrics: dict[str, Series]
    evaluations: list[Evaluation]
    """Only those that have a pass rate."""
    held_out_digest: str | None
    finished: bool
    stop_reason: str
    notes: list[str]
    """What reading the files left out."""

    def known(self, key: str) -> dict[int, float]:
        return {step: value for step, value in self.metrics.get(key, {}).items() if value is not None}

    @property
    def truthfulness(self) -> list[Evaluation]:
        """The evaluations that measured it, with it and its interval in the pass rate's place."""
        return [
            replace(each, pass_rate=each.truthfulness, low=each.truthfulness_low, high=each.truthfulness_high)
            for each in self.evaluations
            if each.truthfulness is not None
        ]

    def last_steps(self, key: str) -> list[int]:
        steps = list(self.known(key))
        return steps[-max(1, steps_averaged(len(steps))) :]

    def mean(self, key: str, steps: Iterable[int]) -> float:
        """The mean over those of the steps that have a value, or 0 if none has."""
        known = self.known(key)
        return fmean([known[step] for step in steps if step in known] or [0])

    @property
    def asynchronous(self) -> bool:
        return bool(self.settings.get("train.asynchronous"))

    @property
    def reward_name(self) -> str:
        return str(self.settings.get("reward") or "")

    @property
    def eval_reward_name(self) -> str:
        return str(self.settings.get("eval.reward") or self.reward_name)

    @cached_property
    def reward_kinds(self) -> dict[Split, RewardKind]:
        names: dict[Split, str] = {"train": self.reward_name, "eval": self.eval_reward_name}
        return {split: kind_of(name, self.folder, split) for split, name in names.items()}


def load_run(path: Path, index: int, label: str) -> Run:
    folder = RunDir(path)
    _check_is_run(folder)
    notes: list[str] = []
    settings = _settings(folder)
    steps, metrics = _metrics(folder, notes)
    planned_steps = None
    with contextlib.suppress(UserError, OSError):  # Another version's recipe is still worth showing.
        planned_steps = folder.read_recipe().steps
    return Run(
        index=index,
        label=label,
        folder=folder,
        settings=settings,
        planned_steps=planned_steps,
        steps=steps,
        metrics=metrics,
        evaluations=_evaluations(folder, max(steps, default=1), notes),
        held_out_digest=_digest(folder.data_file("eval")),
        finished=folder.summary_file.exists(),
        stop_reason=shown(without_logins(read_text(folder.stop_file).strip()), MAX_REASON_CHARACTERS),
        notes=notes,
    )


def _check_is_run(folder: RunDir) -> None:
    path = folder.path
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Give a run's folder, the one that holds metrics.jsonl.")
    if not folder.metrics_file.exists() and not folder.recipe_file.exists():
        inside = some_of(sorted(str(file.parent) for file in path.glob(f"*/{folder.metrics_file.name}")))
        remedy = f"Name the runs inside it: {inside}" if inside else "Give the run.dir of `rl-train run`."
        raise UserError(f"{path} is not a run: it has no metrics.jsonl or recipe.json. {remedy}")


def _settings(folder: RunDir) -> dict[str, Any]:
    stored = read_object(folder.recipe_file)
    if (version := stored.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"{folder.recipe_file} has format {version!r:.20}, which needs a newer rl-train. Upgrade it.")
    return flatten(stored)


def _metrics(folder: RunDir, notes: list[str]) -> tuple[list[int], dict[str, Series]]:
    rows = list(read_records(folder.metrics_file, _STEP, notes))
    latest = {row.step: row for row in rows}
    if repeats := len(rows) - len(latest):
        notes.append(f"metrics.jsonl repeats steps in {counted(repeats, 'row')}. Each step's last row is used.")
    metrics: dict[str, Series] = defaultdict(dict)
    not_numbers = set()
    for step, row in sorted(latest.items()):
        for key, value in {"reward": row.reward, **(row.model_extra or {})}.items():
            if value is None or isinstance(value, int | float):
                metrics[key][step] = float(value) if value is not None and abs(value) <= LARGEST_VALUE else None
            else:
                not_numbers.add(key)
    if not_numbers:
        notes.append(f"Values that are not numbers are left out: {some_of(map(short_name, sorted(not_numbers)))}.")
    return sorted(latest), dict(metrics)


def _evaluations(folder: RunDir, last_step: int, notes: list[str]) -> list[Evaluation]:
    latest = {result.step: result for result in read_records(folder.evaluations_file, _EVALUATION, notes)}
    if unknown := sum(result.pass_rate is None for result in latest.values()):
        notes.append(f"Left out: {counted(unknown, 'evaluation')} in which the grader failed on every answer.")
    if not latest:
        return _summarised_evaluations(folder, last_step)
    return [result for _, result in sorted(latest.items()) if result.pass_rate is not None]


def _summarised_evaluations(folder: RunDir, last_step: int) -> list[Evaluation]:
    summary = read_object(folder.summary_file)
    unknown = dict.fromkeys(("low", "high", "answered", "pass_rate_when_answered"))
    rows = [
        summary.get(when) or {"step": step, "answers": 0, "pass_rate": summary.get(f"eval_{when}"), **unknown}
        for when, step in (("before", 0), ("after", last_step))
    ]
    try:
        return [result for result in map(_EVALUATION.validate_python, rows) if result.pass_rate is not None]
    except ValueError:
        raise UserError(f"{folder.summary_file} has a damaged evaluation. Repair or delete the file.") from None


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
