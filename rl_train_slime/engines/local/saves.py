"""TRL's checkpoints."""

import json
from pathlib import Path

from rl_train_slime.checkpoints.locations import SAVE_PREFIX, STATE_FILE
from rl_train_slime.engines.saves import Save, missing, numbered_folders, torn_archive, torn_json, torn_weights
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

POSITION_FILE = "data_position.json"
SHARDED_FILES = ("optimizer.bin", "pytorch_model_fsdp.bin")


class LocalSave(Save):
    def flaw(self) -> str | None:
        state = [self.folder / name for name in (SHARDED_FILES if was_sharded(self) else ["optimizer.pt"])]
        needed = [self.folder / STATE_FILE, *state, self.folder / "scheduler.pt"]
        archives = {*state, *self.folder.glob("*.pt*")}
        states = filter(Path.exists, (self.folder / STATE_FILE, self.folder / POSITION_FILE))
        return missing(needed) or torn_archive(sorted(archives)) or torn_json(states) or torn_weights(self.folder)


def was_sharded(save: Save) -> bool:
    return any((save.folder / name).exists() for name in SHARDED_FILES)


def saves(recipe: Recipe, run: RunDir) -> list[Save]:
    found = numbered_folders(run.checkpoints, SAVE_PREFIX)
    return [LocalSave(number // recipe.train.optimizer_steps, folder) for number, folder in found]


def batches_drawn(save: Save) -> int:
    """How far through the data the run was. Only dynamic sampling draws more than one batch a step."""
    file = save.folder / POSITION_FILE
    return int(json.loads(file.read_bytes())["batches_drawn"]) if file.exists() else save.step


def position_file(root: Path, optimizer_step: int) -> Path:
    return root / f"{SAVE_PREFIX}{optimizer_step}" / POSITION_FILE
