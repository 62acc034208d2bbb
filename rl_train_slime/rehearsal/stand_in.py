"""Choose the model that a rehearsal trains."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rl_train_slime.data.rows import Row
from rl_train_slime.errors import UserError
from rl_train_slime.models.recorded import RECORDED_CONFIGS
from rl_train_slime.models.reward_model import DEFAULT_PATH
from rl_train_slime.models.source import ModelSource
from rl_train_slime.rehearsal.replies import replies_for

LARGEST_TRAINED_AS_IT_IS = 700_000_000
BUILDER = Path(__file__).with_name("tiny_model.py")
TINY_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # Not a multiple of 128, so that padding, if it crept back, would show in the log-prob gap.
    "vocab_size": 1000,
    "max_position_embeddings": 32768,
}
SIZED_BY_THE_REAL_MODEL = (
    "layer_types",
    "max_window_layers",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "auto_map",
)


def tiny_model(real: ModelSource, folder: Path) -> ModelSource:
    """The real model's family and options at a tiny size. `build` writes its files."""
    kept = {key: value for key, value in real.config.items() if key not in SIZED_BY_THE_REAL_MODEL}
    return ModelSource(str(folder), kept | TINY_SIZES, folder)


def tiny_reward_model(folder: Path) -> ModelSource:
    """CodeRM-NT's architecture. Its weights are large enough for the text to matter to a score."""
    return tiny_model(
        ModelSource(DEFAULT_PATH, RECORDED_CONFIGS[DEFAULT_PATH] | {"initializer_range": 0.1}, None), folder
    )


def build(model: ModelSource, rows: list[Row], python: str, seed: int, rewards: Sequence[str] = ()) -> None:
    if not model.missing_files():
        return
    print(f"Making {Path(model.location).name}...", flush=True)
    prompts = [row.prompt for row in rows]
    request = {"config": model.config, "prompts": prompts, "replies": replies_for(rewards), "seed": seed}
    result = subprocess.run(
        [python, "-P", str(BUILDER), model.location],
        input=json.dumps(request),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        errors="replace",
    )
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise UserError(f"A tiny model of this architecture could not be made ({reason}). Set a small model.path.")
