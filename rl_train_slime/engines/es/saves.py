"""The ES engine's checkpoints: a Hugging Face model in fp32. Seeds and prompts follow from the step alone."""

import json
from pathlib import Path

from rl_train_slime.checkpoints.locations import SAVE_PREFIX, STATE_FILE
from rl_train_slime.engines.saves import Save, missing, numbered_folders, torn_json, torn_weights
from rl_train_slime.errors import UserError
from rl_train_slime.files import write_json
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

FORMAT_VERSION = 1


class EsSave(Save):
    def flaw(self) -> str | None:
        described = [self.folder / name for name in (STATE_FILE, "config.json")]
        return missing(described) or torn_json(described) or torn_weights(self.folder)


def saves(recipe: Recipe, run: RunDir) -> list[Save]:
    return [EsSave(step, folder) for step, folder in numbered_folders(run.checkpoints, SAVE_PREFIX)]


def folder_of(run: RunDir, step: int) -> Path:
    return run.checkpoints / f"{SAVE_PREFIX}{step}"


def write_state(folder: Path, checksum: str) -> None:
    write_json(folder / STATE_FILE, {"format_version": FORMAT_VERSION, "checksum": checksum})


def require_same_weights(save: Save, checksum: str) -> None:
    """`checksum` is that of the weights that were loaded from it."""
    state = json.loads((save.folder / STATE_FILE).read_bytes())
    if state.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{save.folder} has a format that needs a newer rl-train. Upgrade it.")
    if state.get("checksum") != checksum:
        raise UserError(
            f"The weights in {save.folder} have changed since they were saved. "
            "Move that folder away to go on from the checkpoint before it."
        )
