"""What the server and the launcher both need to know of the reward model, without importing torch."""

from collections.abc import Mapping
from typing import Any

from rl_train_slime.errors import UserError
from rl_train_slime.models.source import ModelSource, find_model

PATH_VARIABLE = "REWARD_MODEL_PATH"
DEFAULT_PATH = "Rishubi/CodeRM-NT"
MAX_TOKENS = 32768


def find_reward_model(name: str) -> ModelSource:
    model = find_model(name, setting=PATH_VARIABLE)
    classes = [str(each) for each in model.config.get("architectures") or []]
    if classes and not any(each.endswith("ForSequenceClassification") for each in classes):
        raise UserError(
            f"{name} is a {classes[0]}, which has no head to score with. "
            f"Set {PATH_VARIABLE} to a sequence classifier with one output, such as {DEFAULT_PATH}."
        )
    return model


def longest_input(config: Mapping[str, Any], wanted: int | None = None) -> int:
    context = config.get("max_position_embeddings") or wanted or MAX_TOKENS
    return int(min(context, wanted or MAX_TOKENS))
