"""Which checkpoints a run keeps."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_train_slime.engines.saves import Save
from rl_train_slime.engines.slime.saves import track
from rl_train_slime.errors import UserError
from rl_train_slime.evaluation.statistics import Evaluation, is_judged, truthfulness_bounds
from rl_train_slime.launch.planning import saves
from rl_train_slime.progress import say
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards.catalogue import JUDGED_REWARD
from rl_train_slime.runs import RunDir

PASSED_OVER = "passed-over"
REMOVING = ".removing"


def pass_over_later_saves(run: RunDir, recipe: Recipe, step: int) -> list[str]:
    """Move them away, or a save that stopped halfway through their old files could look whole. Says why."""
    later = {save: save.flaw() for save in saves(recipe) if save.step > step}
    for save in later:
        _move(save, run.checkpoints / PASSED_OVER)
    if recipe.engine == "slime":
        track(run, step)
    return [f"The checkpoint of step {save.step} is passed over: {flaw}." for save, flaw in later.items()]


@dataclass(frozen=True)
class Rated:
    """A checkpoint with the held-out result at its own step."""

    save: Save
    result: Evaluation
    low: float
    high: float
    """Bounds on what it is ranked by. They differ only where an earlier release stored no truthfulness."""


def best_saves(run: RunDir, recipe: Recipe, candidates: Sequence[Save]) -> list[Rated]:
    """The checkpoint with the highest proven result, then any that may be better. The later of two equals wins."""
    rated = _rated(run, recipe, candidates)
    if not rated:
        return []
    best = max(rated, key=lambda each: (each.low, each.save.step))
    rivals = [each for each in rated if (each.high, each.save.step) > (best.low, best.save.step)]
    return [best, *(each for each in rivals if each is not best)]


def _best_by_pass_rate(run: RunDir, recipe: Recipe, candidates: Sequence[Save]) -> Save | None:
    """The best of the checkpoints without a truthfulness. An earlier release kept it, and a user may rely on it."""
    rated = [each for each in _rated(run, recipe, candidates) if each.result.truthfulness is None]
    return max(rated, key=lambda each: (each.result.pass_rate, each.save.step)).save if rated else None


def _rated(run: RunDir, recipe: Recipe, candidates: Sequence[Save]) -> list[Rated]:
    results = {result.step: result for result in run.evaluations()}
    return [
        Rated(save, result, *bounds)
        for save in candidates
        if (result := results.get(save.step)) and (bounds := _bounds(run, recipe.eval_reward, result))
    ]


def _bounds(run: RunDir, reward: str, result: Evaluation) -> tuple[float, float] | None:
    """The least and the most that the step's truthfulness can be if `truthrl` graded, and else its pass rate."""
    if result.pass_rate is None:
        return None
    if not is_judged(reward):
        return result.pass_rate, result.pass_rate
    if result.truthfulness is not None:
        return result.truthfulness, result.truthfulness
    if reward != JUDGED_REWARD:  # A mix's statuses and rewards also depend on its other parts.
        return -1.0, 1.0
    with contextlib.suppress(UserError):  # Damaged answers only leave the bounds wider.
        return truthfulness_bounds(result, run.answers("eval", result.step))
    return truthfulness_bounds(result, [])


class Pruner:
    """Removes old checkpoints while the trainer runs. Only whole ones count among those that stay."""

    def __init__(self, run: RunDir, recipe: Recipe, first_step: int) -> None:
        self._run, self._recipe, self._newest = run, recipe, first_step
        self._complained = False

    def prune(self, *, even_if_nothing_is_new: bool = False) -> None:
        try:
            found = saves(self._recipe)
            if new := [save.step for save in found if save.step > self._newest and save.flaw() is None]:
                self._newest = new[-1]
                shutil.rmtree(self._run.checkpoints / PASSED_OVER, ignore_errors=True)
            if new or even_if_nothing_is_new:
                self._remove_old([save for save in found if save.step <= self._newest])
        except (OSError, UserError) as error:
            if not self._complained:  # A full disk later is better than stopping the run now.
                say(f"Warning: old checkpoints could not be removed: {error}")
            self._complained = True

    def _remove_old(self, found: list[Save]) -> None:
        keep = self._recipe.train.keep_checkpoints
        if keep is None or len(found) <= keep:
            return
        whole = [save for save in found if save.flaw() is None]
        best = [each.save for each in best_saves(self._run, self._recipe, whole)]
        kept = [*best, _best_by_pass_rate(self._run, self._recipe, whole)]
        trash = self._run.checkpoints / REMOVING
        for save in whole[:-keep]:
            if save not in kept:
                _move(save, trash)  # First, so that nobody finds half of it.
                say(f"Removed the checkpoint of step {save.step}, since train.keep_checkpoints is {keep}.")
        shutil.rmtree(trash, ignore_errors=True)


def _move(save: Save, parent: Path) -> None:
    target = parent / save.folder.name
    shutil.rmtree(target, ignore_errors=True)
    for path in filter(Path.exists, save.paths):
        moved = target / path.relative_to(save.folder.parent)  # A critic's folder has the same name as the policy's.
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
