"""How a function that slime calls finds its run."""

import functools
import os
from pathlib import Path

from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RUN_DIR_VARIABLE, RunDir


def this_run() -> RunDir:
    return RunDir(Path(os.environ[RUN_DIR_VARIABLE]))


@functools.cache
def this_recipe() -> Recipe:
    return this_run().read_recipe()
