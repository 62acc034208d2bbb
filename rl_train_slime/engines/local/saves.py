"""TRL's checkpoints."""

import json
from pathlib import Path

from rl_train_slime.engines.saves import Save, missing, numbered_folders, torn_archive
from rl_train_slime.errors import UserError
from rl_train_slime.models.tensor_files import read_header
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

PREFIX = "checkpoint-"
STATE_FILE = "trainer_state.json"
POSITION_FILE = "data_position.json"
SHARDED_FILES = ("optimizer.bin", "pytorch_model_fsdp.bin")


class LocalSave(Save):
    def flaw(self) -> str | None:
        sharded = [self.folder / name for name in SHARDED_FILES]
        state = sharded if any(map(Path.exists, sharded)) else [self.folder / "optimizer.pt"]
        needed = [self.folder / STATE_FILE, *state, self.folder / "scheduler.pt"]
        archives = {*state, *self.folder.glob("*.pt*")}
        return missing(needed) or torn_archive(sorted(archives)) or self._torn_json() or self._torn_weights()

    def _torn_json(self) -> str | None:
        for file in self.folder.glob("*.json"):
            try:
                if file.name in (STATE_FILE, POSITION_FILE) or file.name.endswith(".index.json"):
                    shards = json.loads(file.read_bytes()).get("weight_map", {}).values()
                    if absent := missing(self.folder / shard for shard in set(shards)):
                        return absent
            except (ValueError, AttributeError):
                return f"{file.name} is cut short"
        return None

    def _torn_weights(self) -> str | None:
        files = list(self.folder.glob("*.safetensors"))
        for file in files:
            try:
                read_header(file)
            except UserError as error:
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                return f"{file.name} is cut short"
        return None if files else "its weights are missing"


def saves(recipe: Recipe, run: RunDir) -> list[Save]:
    found = numbered_folders(run.checkpoints, PREFIX)
    return [LocalSave(number // recipe.train.optimizer_steps, folder) for number, folder in found]


def batches_drawn(save: Save) -> int:
    """How far through the data the run was. Only dynamic sampling draws more than one batch a step."""
    file = save.folder / POSITION_FILE
    return int(json.loads(file.read_bytes())["batches_drawn"]) if file.exists() else save.step


def position_file(root: Path, optimizer_step: int) -> Path:
    return root / f"{PREFIX}{optimizer_step}" / POSITION_FILE
