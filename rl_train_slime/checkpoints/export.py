"""From a saved step of any engine to a Hugging Face model."""

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_train_slime.checkpoints import comparison
from rl_train_slime.checkpoints.blocks import Source
from rl_train_slime.checkpoints.completeness import whole_weights
from rl_train_slime.checkpoints.dist_metadata import TORCH_DTYPES
from rl_train_slime.checkpoints.dist_reader import DistCheckpoint, DistWeights
from rl_train_slime.checkpoints.hugging_face import Safetensors, write_shards
from rl_train_slime.checkpoints.locations import ADAPTER_CONFIG, METADATA, saved_weights
from rl_train_slime.checkpoints.lora import MergedWeights
from rl_train_slime.checkpoints.staging import CONFIG, Target, sync
from rl_train_slime.errors import UserError
from rl_train_slime.files import write_json
from rl_train_slime.models.architecture import read_architecture
from rl_train_slime.models.source import (
    DESCRIPTION_FILES,
    HUB_ID,
    ModelSource,
    fetch_description,
    fetch_model,
    find_model,
    read_json,
)
from rl_train_slime.models.tensor_files import total_bytes
from rl_train_slime.progress import byte_progress

SETTING = "--origin-hf-dir"
SHARD_BYTES = 5 * 10**9
IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)/?$")
# A config or a tokenizer can name code beside it.
COPIED = (*DESCRIPTION_FILES, "*.py")
# These describe other weights, or a run. config.json is written last.
NOT_COPIED = ("*.index.json", ADAPTER_CONFIG, "trainer_state.json", CONFIG)


def export_model(
    path: Path,
    folder: Path,
    origin_name: str | None = None,
    *,
    shard_bytes: int | None = None,
    force: bool = False,
    verify: bool = False,
    vocabulary: int | None = None,
) -> str:
    """Returns a line that says what was written."""
    saved = saved_weights(path)
    Target.checked(folder, CONFIG, force, [saved])  # Rather than after a download.
    source, origin = _read(saved, origin_name)
    if vocabulary not in (None, origin.config.get("vocab_size")):
        raise UserError(f"--vocab-size is {vocabulary}, but config.json has {origin.config.get('vocab_size')}.")
    if origin.lacks_tokenizer():
        print(f"Warning: {origin.location} has no tokenizer, so {folder} will have none.", file=sys.stderr)
    origin_folder, size = Path(origin.location), total_bytes(source.tensors)
    files = _files_to_copy(origin_folder)
    target = Target.checked(folder, CONFIG, force, [saved, origin_folder])
    with target.staged() as staged:
        target.require_space(size + sum((origin_folder / file).stat().st_size for file in files))
        with byte_progress("Exporting", size) as advance:
            shards = write_shards(staged, source, shard_bytes or SHARD_BYTES, advance)
        for file in files:
            (staged / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(origin_folder / file, staged / file)
        sync(staged)
        if verify:
            comparison.verify(source, Safetensors(staged, shards))
        write_json(staged / CONFIG, _config(origin, source))
    done = "Exported and verified" if verify else "Exported"
    return f"{done} {saved} ({size / 1e9:.3g} GB) in {folder}, with the config and tokenizer of {origin.name}"


def _read(saved: Path, origin_name: str | None) -> tuple[Source, ModelSource]:
    """The weights, and the model whose config and tokenizer go with them."""
    if (saved / METADATA).exists():
        checkpoint = DistCheckpoint(saved)
        origin = _origin(origin_name, checkpoint.arguments.get("hf_checkpoint"), fetch_description)
        return DistWeights(checkpoint, read_architecture(origin.config, origin.name), origin.name), origin
    if (saved / ADAPTER_CONFIG).exists():
        config = read_json(saved / ADAPTER_CONFIG)
        origin = _origin(origin_name, config.get("base_model_name_or_path"), fetch_model, config.get("revision"))
        return MergedWeights(saved, config, whole_weights(origin)), origin
    if origin_name:
        print(f"{SETTING} is not used, since {saved} has a config and tokenizer of its own.", file=sys.stderr)
    whole = find_model(str(saved.absolute()), "--input-dir")
    # Training turns the cache off, which would slow all generation.
    return whole_weights(whole), ModelSource(whole.name, whole.config | {"use_cache": True}, whole.folder)


def _origin(
    given: str | None, recorded: object, fetch: Callable[[ModelSource], ModelSource], revision: object = None
) -> ModelSource:
    name, revision = (given, None) if given else _where_now(recorded, revision)
    model = find_model(name, SETTING)
    if not model.on_hub:
        return model
    model = fetch(model)
    if revision not in (None, "main", found := Path(model.location).name):
        raise UserError(
            f"Training started from revision {revision} of {name}, and the one here is {found}. Give {SETTING} a "
            f"download of that revision, or give it {name} to use this one all the same."
        )
    return model


def _where_now(recorded: object, revision: object) -> tuple[str, object]:
    """The name and revision of the model that training started from."""
    if isinstance(recorded, str):
        if os.path.isfile(Path(recorded, CONFIG)) or HUB_ID.fullmatch(recorded):  # noqa: PTH113 (never raises)
            return recorded, revision
        if cached := IN_HUB_CACHE.search(recorded):  # That of another machine or container.
            return cached[1].replace("--", "/"), cached[2]
    whereabouts = f"is no longer in {recorded}" if isinstance(recorded, str) else "is not recorded"
    raise UserError(f"The model that training started from {whereabouts}. Name it with {SETTING}.")


def _files_to_copy(folder: Path) -> list[Path]:
    files = {file.relative_to(folder) for pattern in COPIED for file in folder.glob(pattern)}
    return sorted(file for file in files if (folder / file).is_file() and not any(map(file.match, NOT_COPIED)))


def _config(origin: ModelSource, source: Source) -> dict[str, Any]:
    """The origin's, but with the type of these weights, since loaders cast to the type that it names."""
    sizes: Counter[str] = Counter()
    for tensor in source.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes
    dtype = next((TORCH_DTYPES[name] for name, _ in sizes.most_common() if name in TORCH_DTYPES), None)
    return origin.config | {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in origin.config}
