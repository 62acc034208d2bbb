"""Is there room for the run's checkpoints and the model's download?"""

import math
import os
import shutil
from pathlib import Path

from rl_train_slime.files import nearest_existing
from rl_train_slime.launch import planning
from rl_train_slime.launch.engine_table import BF16_BYTES, engine_of
from rl_train_slime.launch.machine_checks import GB, parameter_count
from rl_train_slime.models.source import ModelSource
from rl_train_slime.recipes import Recipe


def checkpoints_on_disk(recipe: Recipe, steps_done: int = 0, already_there: int = 0) -> int:
    """The most further checkpoints that the run will have at one time."""
    saves = math.ceil((recipe.steps - steps_done) / recipe.save_every)
    if keep := recipe.train.keep_checkpoints:
        # Beside those: the one being written, and the best.
        return min(saves, max(1, keep + 1 + bool(recipe.data.eval) - already_there))
    return saves


def disk_problems(recipe: Recipe, model: ModelSource, steps_done: int) -> list[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = nearest_existing(recipe.run_dir)
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        return [f"run.dir cannot be made, because {folder} is not a folder that you can write to."]
    problems = []
    parameters = parameter_count(model)
    saves = checkpoints_on_disk(recipe, steps_done, len(planning.saves(recipe)))
    each = parameters * engine_of(recipe).checkpoint_bytes(recipe)
    if saves * each > (free := shutil.disk_usage(folder).free):
        problems.append(
            f"{saves} checkpoint(s) of about {each / GB:.1f} GB need {saves * each / GB:.0f} GB, and {folder} has "
            f"{free / GB:.0f} GB free. Move run.dir, or lower train.keep_checkpoints or train.saves."
        )
    cache = nearest_existing(Path(HF_HUB_CACHE))
    download = parameters * BF16_BYTES if model.on_hub and model.missing_files() else 0
    if download > (free := shutil.disk_usage(cache).free):
        problems.append(
            f"{model.name} is {download / GB:.0f} GB, and {cache} has {free / GB:.0f} GB free. Set HF_HOME."
        )
    return problems
