"""Which Megatron checkpoint a run starts from."""

import shlex
from pathlib import Path

from rl_train_slime.checkpoints.locations import latest_iteration
from rl_train_slime.errors import UserError
from rl_train_slime.models.architecture import Architecture
from rl_train_slime.models.source import ModelSource
from rl_train_slime.recipes import Recipe


def converted_checkpoint(recipe: Recipe) -> Path | None:
    if recipe.model.converted is None:
        return None
    folder = Path(recipe.model.converted).expanduser().absolute()
    return folder if folder.exists() else None


def converted_problems(recipe: Recipe, model: ModelSource, architecture: Architecture) -> list[str]:
    converted = converted_checkpoint(recipe)
    if converted is None:
        return []
    from rl_train_slime.checkpoints.belonging import require_checkpoint_of  # numpy would slow every other plan.

    try:
        require_checkpoint_of(converted, model, architecture)
    except (UserError, OSError) as error:
        # Never with --force: the folder may be the only copy of something.
        command = shlex.join(["rl-train", "convert", "--hf-checkpoint", model.name, "--save", str(converted)])
        return [
            f"{error}\nCheck model.path and model.converted. To start from the weights of {model.name}, set "
            f"model.converted= to nothing, or move that folder away and run: {command}"
        ]
    return []


def converted_note(converted: Path, model: ModelSource) -> str:
    note = f"Starts from the converted checkpoint in {converted}."
    if (iteration := latest_iteration(converted)) is not None:
        return f"{note} It is iteration {iteration} of a run, so only its architecture was compared with the model's."
    if model.missing_weights():
        return f"{note} A launch compares its weights with the model's, once those are downloaded."
    return note
