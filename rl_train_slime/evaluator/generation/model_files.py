"""Finds the weights that --model stands for, without loading them."""

import hashlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from rl_train_slime.checkpoints.locations import ADAPTER_CONFIG, METADATA, saved_weights
from rl_train_slime.checkpoints.mending import fetch_usable_model
from rl_train_slime.errors import UserError
from rl_train_slime.evaluator.run_settings import prompting_overrides, run_of
from rl_train_slime.models.source import HUB_ID, find_model, read_json

_OPTION = "--model"
_PIECES, _PIECE_BYTES = 64, 1 << 16
_DIGESTED = ("*.safetensors", "*.jinja", "config.json", "tokenizer*.json", ADAPTER_CONFIG)


@dataclass(frozen=True)
class ModelFiles:
    base: Path
    adapter: Path | None = None

    def digest(self) -> str:
        """Of pieces from all over each file. Training changes nearly every weight, and reading all would be slow."""
        digest = hashlib.sha256()
        for folder in filter(None, (self.base, self.adapter)):
            for file in sorted(file for pattern in _DIGESTED for file in folder.glob(pattern)):
                size = file.stat().st_size
                with file.open("rb") as opened:
                    for position in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                        digest.update(os.pread(opened.fileno(), _PIECE_BYTES, position))
        return digest.hexdigest()[:16]


def find_files(name: str) -> ModelFiles:
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (never raises)
    if not folder.is_dir():
        return ModelFiles(_whole(name))
    try:
        saved = saved_weights(folder)
    except UserError as error:
        raise UserError(str(error).replace("--input-dir", _OPTION)) from None
    export = shlex.join(["rl-train", "export", "--input-dir", name, "--output-dir", "MODEL"])
    if (saved / METADATA).exists():
        raise UserError(f"{saved} is in Megatron's format. Run `{export}`, and give {_arguments_for_export(name)}.")
    if not (saved / ADAPTER_CONFIG).exists():
        return ModelFiles(_whole(str(saved.absolute())))
    base = read_json(saved / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not (os.path.isdir(base) or HUB_ID.fullmatch(base)):  # noqa: PTH112
        raise UserError(
            f"The model that the adapter in {saved} was trained on is not at {base}. "
            f"Run `{export} --origin-hf-dir BASE`, and give {_arguments_for_export(name)}."
        )
    return ModelFiles(_whole(base), saved)


def _arguments_for_export(name: str) -> str:
    """An exported model does not know its run's settings."""
    run = run_of(name)
    return shlex.join([_OPTION, "MODEL", *(prompting_overrides(run.read_recipe()) if run else [])])


def _whole(name: str) -> Path:
    return Path(fetch_usable_model(find_model(name, _OPTION)).location)
