"""What a run is busy with. slime's processes note it in the run directory, where the launcher reads it."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from rl_train_slime.files import write_json
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

Kind = Literal["starting", "loading", "generating", "training", "saving", "syncing", "evaluating", "finishing"]
WORDING: dict[Kind, str] = {
    "starting": "starting the trainer",
    "loading": "loading the weights into the trainer and SGLang",
    "generating": "generating the completions of step {}",
    "training": "training step {}",
    "saving": "saving the checkpoint of step {}",
    "syncing": "sending the weights of step {} to SGLang",
    "evaluating": "evaluating at step {}",
    "finishing": "finishing after step {}",
}


@dataclass(frozen=True)
class Activity:
    kind: Kind
    step: int = 0

    def __str__(self) -> str:
        return WORDING[self.kind].format(self.step)

    def note(self, run: RunDir) -> None:
        write_json(run.activity_file, asdict(self))


def end_activity(run: RunDir) -> None:
    run.activity_file.unlink(missing_ok=True)


def noted_activity(run: RunDir) -> Activity | None:
    try:
        return Activity(**json.loads(run.activity_file.read_bytes()))
    except FileNotFoundError:
        return None


def evaluation_is_due(recipe: Recipe, step: int) -> bool:
    return recipe.data.eval is not None and (step % recipe.eval_every == 0 or step == recipe.steps)


def evaluation_is_owed(recipe: Recipe, run: RunDir, step: int) -> bool:
    """slime evaluates after it saves, so a run may stop between the two."""
    return evaluation_is_due(recipe, step) and all(result.step != step for result in run.evaluations())
