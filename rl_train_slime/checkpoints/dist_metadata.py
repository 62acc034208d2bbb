"""The `.metadata` file of torch.distributed.checkpoint: which chunks each tensor has, and where each is."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_train_slime.checkpoints import pickles
from rl_train_slime.checkpoints.layout import Shape
from rl_train_slime.checkpoints.locations import METADATA
from rl_train_slime.checkpoints.pickles import Call, Name, instance
from rl_train_slime.checkpoints.torch_archive import MALFORMED, Place
from rl_train_slime.errors import UserError
from rl_train_slime.models.tensor_files import MAX_DIMENSIONS

TORCH_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
CLASSES = "torch.distributed.checkpoint.metadata"


@dataclass(frozen=True)
class Chunk:
    offsets: Shape
    sizes: Shape
    place: Place


@dataclass
class ChunkedTensor:
    dtype: str
    """As safetensors names it, or for a type that we cannot convert, as torch does."""
    shape: Shape
    chunks: list[Chunk] = field(default_factory=list)


@dataclass
class Metadata:
    tensors: dict[str, ChunkedTensor] = field(default_factory=dict)
    objects: dict[str, Place] = field(default_factory=dict)
    file_sizes: dict[Path, int] = field(default_factory=dict)
    """How long each file must at least be, with the optimizer's entries."""


def read_metadata(folder: Path) -> Metadata:
    """Without the optimizer's entries."""
    with (folder / METADATA).open("rb") as file:
        data = file.read(min(os.fstat(file.fileno()).st_size, pickles.MAX_BYTES + 1))
    try:
        return _understood(pickles.loads(data).state, folder)
    except MALFORMED as error:
        reason = error if type(error) is ValueError else "it does not describe a checkpoint"
        raise UserError(f"{folder / METADATA} is damaged: {reason}.") from None


def _understood(state: dict[str, Any], folder: Path) -> Metadata:
    entries = {key: each for key, each in state["state_dict_metadata"].items() if "optimizer" not in key.split(".")}
    places, metadata = {}, Metadata()
    for index, stored in state["storage_data"].items():
        key, offsets, place = index.state["fqn"] + "", index.state.get("offset"), _place(stored.state, folder)
        metadata.file_sizes[place.file] = max(metadata.file_sizes.get(place.file, 0), place.start + place.length)
        if key in entries:
            places[key, offsets and _sizes(offsets.arguments[0])] = place
    names = {name: dtype for dtype, name in TORCH_DTYPES.items()}
    for key, entry in entries.items():
        if entry.function.name == "BytesStorageMetadata":
            metadata.objects[key] = places[key, None]
            continue
        dtype = entry.state["properties"].state[0].name
        tensor = ChunkedTensor(names.get(dtype, dtype), _sizes(entry.state["size"].arguments[0]))
        for chunk in entry.state["chunks"]:
            offsets, sizes = (_sizes(chunk.state[name].arguments[0]) for name in ("offsets", "sizes"))
            if not len(offsets) == len(sizes) == len(tensor.shape) or (key, offsets) not in places:
                raise ValueError(f"a chunk of {key} has no place")
            tensor.chunks.append(Chunk(offsets, sizes, places[key, offsets]))
        metadata.tensors[key] = tensor
    return metadata


def _sizes(numbers: Any) -> Shape:
    if len(numbers) > MAX_DIMENSIONS or any(type(number) is not int or not 0 <= number < 1 << 63 for number in numbers):
        raise ValueError("it has an impossible size")
    return tuple(numbers)


def _place(stored: dict[str, Any], folder: Path) -> Place:
    name = stored["relative_path"]
    if "/" in name or not name.isprintable() or not name.endswith(".distcp"):
        raise ValueError("it names a file that is not one of its own .distcp files")
    if stored.get("transform_descriptors"):
        raise ValueError("its tensors are compressed or encrypted, which Megatron never does")
    return Place(folder / name, *_sizes((stored["offset"], stored["length"])))


def write_metadata(folder: Path, metadata: Metadata) -> None:
    entries = {key: _pickled(tensor) for key, tensor in metadata.tensors.items()}
    entries |= {key: instance(CLASSES, "BytesStorageMetadata") for key in metadata.objects}
    places = {_index(fqn=key, index=None): place for key, place in metadata.objects.items()}
    for key, tensor in metadata.tensors.items():
        for number, chunk in enumerate(tensor.chunks):
            places[_index(fqn=key, index=number, offset=_size(chunk.offsets))] = chunk.place
    identity: dict[str, Any] = {"checkpoint_id": None, "save_id": str(uuid.uuid4()), "load_id": None, "modules": []}
    state = {
        "state_dict_metadata": entries,
        "planner_data": {},
        "storage_data": {index: _storage_info(place) for index, place in places.items()},
        "storage_meta": instance(CLASSES, "StorageMeta", identity),
        "version": "1.0.0",
    }
    (folder / METADATA).write_bytes(pickles.dumps(instance(CLASSES, "Metadata", state)))


def _pickled(tensor: ChunkedTensor) -> Call:
    strided = Call(Name("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Name(CLASSES, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Name("torch", TORCH_DTYPES[tensor.dtype]), strided, False, contiguous, False)
    chunks = [
        instance(CLASSES, "ChunkStorageMetadata", {"offsets": _size(chunk.offsets), "sizes": _size(chunk.sizes)})
        for chunk in tensor.chunks
    ]
    state = {"properties": instance(CLASSES, "TensorProperties", properties), "size": _size(tensor.shape)}
    return instance(CLASSES, "TensorStorageMetadata", state | {"chunks": chunks})


def _size(numbers: Shape) -> Call:
    return Call(Name("torch", "Size"), (numbers,))


def _index(**state: Any) -> Call:
    return instance(CLASSES, "MetadataIndex", state)


def _storage_info(place: Place) -> Call:
    state = {"relative_path": place.file.name, "offset": place.start, "length": place.length}
    return instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", state)
