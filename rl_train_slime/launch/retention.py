"""Which checkpoints a run keeps."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rl_train_slime.engines.saves import Save
from rl_train_slime.engines.slime.saves import track
from rl_train_slime.errors import UserError
from rl_train_slime.evaluation.statistics import Evaluation, ranking_metric
from rl_train_slime.launch.planning import saves
from rl_train_slime.progress import say
from rl_train_slime.recipes import Recipe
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


def best_save(run: RunDir, recipe: Recipe, candidates: Sequence[Save]) -> tuple[Save, Evaluation] | None:
    """The checkpoint with the best held-out result at its own step, and that result. The later of two equals wins."""
    results = {result.step: result for result in run.evaluations()}
    rated = [
        (metric, save)
        for save in candidates
        if save.step in results and (metric := ranking_metric(results[save.step], recipe.eval_reward)) is not None
    ]
    if not rated:
        return None
    _, best = max(rated, key=lambda pair: (pair[0], pair[1].step))
    return best, results[best.step]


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
        best = best_save(self._run, self._recipe, whole)
        trash = self._run.checkpoints / REMOVING
        for save in whole[:-keep]:
            if not best or save != best[0]:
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
