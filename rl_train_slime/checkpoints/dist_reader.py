"""Read a torch_dist checkpoint, however TP and PP cut it up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_train_slime.checkpoints.blocks import Block, Rows, pieces
from rl_train_slime.checkpoints.dist_metadata import Chunk, ChunkedTensor, read_metadata
from rl_train_slime.checkpoints.layout import (
    Weight,
    hugging_face_shapes,
    megatron_shapes,
    shape_problems,
    type_problems,
    weights_of,
)
from rl_train_slime.checkpoints.megatron_arguments import argument_problems
from rl_train_slime.checkpoints.torch_archive import MALFORMED, Place, StoredChunk, read_object
from rl_train_slime.errors import UserError, refuse_if_any, some_of
from rl_train_slime.models.architecture import Architecture
from rl_train_slime.models.tensor_files import FLOAT_BYTES, Tensor

COMMON_FILE = "common.pt"
# Where megatron-core keeps the same state from 0.19 on.
COMMON_OBJECT = "common_state/shard_0_1"
SAMPLE_BYTES = 16 << 10


class DistCheckpoint:
    """One step's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metadata = read_metadata(folder)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Megatron's settings when it saved. Empty if it stored none."""
        file, place = self.folder / COMMON_FILE, self.metadata.objects.get(COMMON_OBJECT)
        if file.exists():
            place = Place(file, 0, file.stat().st_size)
        if place is None:
            raise UserError(f"The checkpoint {self.folder} is incomplete: it has no {COMMON_FILE}.")
        try:
            common = read_object(place)
            arguments = (common[0] if isinstance(common, list) else common).get("args")
            return dict(getattr(arguments, "state", arguments) or {})
        except MALFORMED as error:
            raise UserError(f"Megatron's settings in {place.file} are damaged: {error}.") from None

    def require_whole_files(self) -> None:
        places = [(key, chunk.place) for key, tensor in self.metadata.tensors.items() for chunk in tensor.chunks]
        places += self.metadata.objects.items()
        sizes = {file: file.stat().st_size if file.is_file() else -1 for file in {place.file for _, place in places}}
        lost = defaultdict(list)
        for key, place in places:
            if place.start + place.length > sizes[place.file]:
                lost[place.file].append(key)
        problems = [
            f"{file.name} is {'missing' if sizes[file] < 0 else 'truncated'}, and with it {some_of(keys)}."
            for file, keys in lost.items()
        ]
        refuse_if_any(f"The checkpoint {self.folder} is incomplete:", problems)


class DistWeights:
    """A checkpoint's weights under their Hugging Face names, once they are known to be exactly this model's set."""

    def __init__(
        self, checkpoint: DistCheckpoint, model: Architecture, model_name: str, *, same_settings: bool = True
    ) -> None:
        checkpoint.require_whole_files()
        self._weights, self._stored = weights_of(model), checkpoint.metadata.tensors
        other_settings = argument_problems(checkpoint.arguments, model)
        problems = (other_settings if same_settings else []) + self._tensor_problems()
        refuse_if_any(f"The checkpoint {checkpoint.folder} does not fit {model_name}:", problems)
        self._tiles = {weight: _tiles(self._stored[weight.key], weight.layer) for weight in self._weights}
        if holed := [weight.key for weight in self._weights if not self._is_covered(weight)]:
            raise UserError(f"The checkpoint {checkpoint.folder} is incomplete: it lacks parts of {some_of(holed)}.")
        dtypes = {span.name: self._stored[weight.key].dtype for weight in self._weights for span in weight.spans}
        shapes = hugging_face_shapes(self._weights)
        self.tensors = {name: Tensor.of_floats(dtypes[name], shape) for name, shape in shapes.items()}

    def _tensor_problems(self) -> list[str]:
        found = {key: tensor.shape for key, tensor in self._stored.items()}
        for weight in self._weights:
            if weight.may_be_padded and (shape := found.get(weight.key)):
                found[weight.key] = (min(shape[0], weight.rows), *shape[1:])
        dtypes = {key: tensor.dtype for key, tensor in self._stored.items()}
        return shape_problems(found, megatron_shapes(self._weights)) + type_problems(dtypes)

    def _is_covered(self, weight: Weight) -> bool:
        """Megatron cuts along a grid, so each band of columns must have every row once."""
        bands = defaultdict(list)
        for tile in self._tiles[weight]:
            bands[tile.columns].append(tile.rows)
        rows, columns = self._extent(weight)
        return _fills(bands, columns) and all(_fills(band, rows) for band in bands.values())

    def _extent(self, weight: Weight) -> tuple[int, int]:
        """With any padding."""
        rows, columns, *_ = (*self._stored[weight.key].shape[weight.layer is not None :], 1)
        return rows, columns

    def blocks(self) -> Iterator[Block]:
        for weight in self._weights:
            reader = self._reader(weight)
            # The padding is read too, since a chunk's checksum covers it.
            for rows in pieces(range(self._extent(weight)[0]), reader.row_bytes):
                data = reader.read(rows)
                for span, place in weight.spans_of(rows):
                    yield Block(span.name, span.rows, data[place.start - rows.start : place.stop - rows.start])

    def samples(self) -> Iterator[Block]:
        """A few rows of every tensor."""
        for weight in self._weights:
            reader = self._reader(weight)
            last_parts = {span.name: (span, place) for span, place in weight.spans_of(range(weight.rows))}
            for span, place in last_parts.values():
                count = max(1, SAMPLE_BYTES // reader.row_bytes)
                # Special tokens, which a fine-tune may change and nothing else, are at a vocabulary's ends.
                for start in (len(place) // 2, *((0, max(0, len(place) - count)) if weight.may_be_padded else ())):
                    chosen = slice(start, start + count)
                    yield Block(span.name, span.rows[chosen], reader.read(place[chosen]))

    def _reader(self, weight: Weight) -> "_Reader":
        return _Reader(weight.key, self._stored[weight.key].dtype, self._extent(weight)[1], self._tiles[weight])


@dataclass(frozen=True)
class _Tile:
    """One layer's part of a chunk."""

    chunk: Chunk
    rows: range
    columns: range
    rows_before: int
    """Of earlier layers in the same chunk."""


def _tiles(tensor: ChunkedTensor, layer: int | None) -> list[_Tile]:
    tiles = []
    for chunk in tensor.chunks:
        if layer is not None and not 0 <= layer - chunk.offsets[0] < chunk.sizes[0]:
            continue
        axes = [range(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)]
        layers_before = 0 if layer is None else layer - axes.pop(0).start
        rows, columns, *_ = (*axes, range(1))
        if rows and columns:
            tiles.append(_Tile(chunk, rows, columns, layers_before * len(rows)))
    return tiles


def _fills(parts: Iterable[range], length: int) -> bool:
    ordered = sorted(parts, key=lambda part: part.start)
    return [*(part.start for part in ordered), length] == [0, *(part.stop for part in ordered)]


class _Reader:
    """Puts one weight's rows together from its tiles."""

    def __init__(self, key: str, dtype: str, columns: int, tiles: list[_Tile]) -> None:
        self._key, self._dtype, self._tiles = key, dtype, tiles
        self._opened: dict[Chunk, StoredChunk] = {}
        self.row_bytes = columns * FLOAT_BYTES[dtype]

    def read(self, rows: range) -> Rows:
        item = FLOAT_BYTES[self._dtype]
        whole = np.empty((len(rows), self.row_bytes), np.uint8)
        for tile in self._tiles:
            first, last = max(rows.start, tile.rows.start), min(rows.stop, tile.rows.stop)
            if first >= last:
                continue
            shift = tile.rows_before - tile.rows.start
            part = self._chunk(tile.chunk).read(range(first + shift, last + shift), len(tile.columns) * item)
            if part.shape == whole.shape:
                return part
            whole[first - rows.start : last - rows.start, tile.columns.start * item : tile.columns.stop * item] = part
        return whole

    def _chunk(self, chunk: Chunk) -> StoredChunk:
        if chunk not in self._opened:
            self._opened[chunk] = StoredChunk(chunk.place, Tensor.of_floats(self._dtype, chunk.sizes), self._key)
        return self._opened[chunk]
