"""From a saved step of any engine to a Hugging Face model."""

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_train_slime.checkpoints import comparison
from rl_train_slime.checkpoints.blocks import Source
from rl_train_slime.checkpoints.completeness import whole_weights
from rl_train_slime.checkpoints.description import Description
from rl_train_slime.checkpoints.dist_metadata import TORCH_DTYPES
from rl_train_slime.checkpoints.dist_reader import DistCheckpoint, DistWeights
from rl_train_slime.checkpoints.hugging_face import Safetensors, write_shards
from rl_train_slime.checkpoints.locations import ADAPTER_CONFIG, METADATA, VERL_ADAPTER, saved_weights
from rl_train_slime.checkpoints.lora import MergedWeights
from rl_train_slime.checkpoints.staging import CONFIG, Target, sync
from rl_train_slime.errors import UserError
from rl_train_slime.files import write_json
from rl_train_slime.models.architecture import read_architecture
from rl_train_slime.models.source import HUB_ID, ModelSource, fetch_description, fetch_model, find_model, read_json
from rl_train_slime.models.tensor_files import total_bytes
from rl_train_slime.progress import byte_progress

SETTING = "--origin-hf-dir"
SHARD_BYTES = 5 * 10**9
IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)/?$")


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
    outer = _model_folder_around(saved, path)
    source, origin, description = _read(saved, outer, origin_name)
    if vocabulary not in (None, description.config.get("vocab_size")):
        raise UserError(f"--vocab-size is {vocabulary}, but config.json has {description.config.get('vocab_size')}.")
    if not description.has_tokenizer():
        print(f"Warning: {origin.location} has no tokenizer, so {folder} will have none.", file=sys.stderr)
    size = total_bytes(source.tensors)
    target = Target.checked(folder, CONFIG, force, [saved, outer or saved, Path(origin.location)])
    with target.staged() as staged:
        target.require_space(size + description.size())
        with byte_progress("Exporting", size) as advance:
            shards = write_shards(staged, source, shard_bytes or SHARD_BYTES, advance)
        description.write_files(staged)
        sync(staged)
        if verify:
            comparison.verify(source, Safetensors(staged, shards))
        write_json(staged / CONFIG, _with_dtype(description.config, source))
    done = "Exported and verified" if verify else "Exported"
    how = "merged into" if isinstance(source, MergedWeights) else "with the config and tokenizer of"
    return f"{done} {saved} ({size / 1e9:.3g} GB) in {folder}, {how} {origin.name}"


def _read(saved: Path, outer: Path | None, origin_name: str | None) -> tuple[Source, ModelSource, Description]:
    """The weights, the model that they come from, and the files that go with them."""
    if (saved / METADATA).exists():
        checkpoint = DistCheckpoint(saved)
        origin = _origin(origin_name, checkpoint.arguments.get("hf_checkpoint"), fetch_description)
        weights = DistWeights(checkpoint, read_architecture(origin.config, origin.name), origin.name)
        return weights, origin, Description.of(origin)
    if (saved / ADAPTER_CONFIG).exists():
        config = read_json(saved / ADAPTER_CONFIG)
        base = _base_of(saved, config, outer, origin_name)
        description = Description.of(base).overridden_by([outer, saved] if outer else [saved])
        return MergedWeights(saved, config, replace(base, config=description.config)), base, description
    if origin_name:
        print(f"{SETTING} is not used, since {saved} has a config and tokenizer of its own.", file=sys.stderr)
    whole = find_model(str(saved.absolute()), "--input-dir")
    # Training turns the cache off, which would slow all generation.
    return whole_weights(whole), whole, Description.of(replace(whole, config=whole.config | {"use_cache": True}))


def _model_folder_around(saved: Path, given: Path) -> Path | None:
    """The nearest folder with a config.json, from `saved` up to the one that the user gave, or to verl's model."""
    saved, given = saved.absolute(), given.absolute()
    top = given.parent if given.name == VERL_ADAPTER else given
    folders = (each for each in (saved, *saved.parents) if each.is_relative_to(top))
    return next((each for each in folders if (each / CONFIG).exists()), None)


def _base_of(adapter: Path, config: Mapping[str, Any], outer: Path | None, given: str | None) -> ModelSource:
    """The model to merge into. Weights that are stored with an adapter may be its base, or include it already."""
    recorded = config.get("base_model_name_or_path")
    if given or not (outer and any(outer.glob("model*.safetensors*"))):
        return _origin(given, recorded, fetch_model, config.get("revision"))
    stored, known = find_model(str(outer), "--input-dir"), _on_this_machine(recorded)
    if known and comparison.are_alike(Safetensors.of(stored), Safetensors.of(known)):
        return known
    if not known and adapter.absolute().name == VERL_ADAPTER:
        return stored
    doubt = f"differ from those of its base, {recorded}" if known else "cannot be compared with its base here"
    raise UserError(
        f"The weights in {outer} may already include the adapter in {adapter}: they {doubt}. To merge it, name its "
        f"base with {SETTING}, which may be that folder. To export the weights as they are, move the adapter out."
    )


def _on_this_machine(name: object) -> ModelSource | None:
    """The model, if all its weights are here without a download."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(UserError, ValueError):
        name, _ = _where_now(name, None)
        if Path(name).is_dir() or isinstance(try_to_load_from_cache(name, CONFIG), str):
            return None if (model := find_model(name)).missing_weights() else model
    return None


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


def _with_dtype(config: dict[str, Any], source: Source) -> dict[str, Any]:
    """The config with the type of these weights, since loaders cast to the type that it names."""
    sizes: Counter[str] = Counter()
    for tensor in source.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes
    dtype = next((TORCH_DTYPES[name] for name, _ in sizes.most_common() if name in TORCH_DTYPES), None)
    return config | {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in config}
