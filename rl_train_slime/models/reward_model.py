"""What the server and the launcher both need to know of the reward model, without importing torch."""

import os
from collections.abc import Mapping
from typing import Any

from rl_train_slime.errors import UserError
from rl_train_slime.models.source import ModelSource, find_model

PATH_VARIABLE = "REWARD_MODEL_PATH"
DEFAULT_PATH = "Rishubi/CodeRM-NT"
MAX_TOKENS = 32768
BATCH_TOKENS = {"cuda": 16384, "cpu": 4096}


def canonical_name(name: str) -> str:
    """One spelling for each folder, by which runs and servers are compared."""
    folder = os.path.expanduser(name)  # noqa: PTH111 (never raises)
    return os.path.realpath(folder) if os.path.isdir(folder) else name  # noqa: PTH112


def find_reward_model(name: str, setting: str = PATH_VARIABLE) -> ModelSource:
    model = find_model(name, setting)
    remedy = f"Set {setting} to a sequence classifier with one output, such as {DEFAULT_PATH}."
    classes = [str(each) for each in model.config.get("architectures") or []]
    if classes and not any(each.endswith("ForSequenceClassification") for each in classes):
        raise UserError(f"{name} is a {classes[0]}, which has no head to score with. {remedy}")
    if isinstance(labels := model.config.get("id2label"), dict) and len(labels) != 1:
        raise UserError(f"{name} has {len(labels)} outputs. {remedy}")
    return model


def longest_input(config: Mapping[str, Any], wanted: int | None = None) -> int:
    context = config.get("max_position_embeddings") or wanted or MAX_TOKENS
    return int(min(context, wanted or MAX_TOKENS))
