"""Write one step's folder of a torch_dist checkpoint. Megatron cuts it for its own TP and PP as it loads."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl_train_slime.checkpoints.blocks import Advance, Rows, pieces
from rl_train_slime.checkpoints.dist_metadata import Chunk, ChunkedTensor, Metadata, write_metadata
from rl_train_slime.checkpoints.dist_reader import COMMON_FILE
from rl_train_slime.checkpoints.hugging_face import Safetensors
from rl_train_slime.checkpoints.layout import Weight, extra_state_keys, megatron_shapes, weights_of
from rl_train_slime.checkpoints.megatron_arguments import stored_arguments
from rl_train_slime.checkpoints.output import Output
from rl_train_slime.checkpoints.pickles import instance
from rl_train_slime.checkpoints.torch_archive import Place, pickled_tensor, write_archive
from rl_train_slime.models.architecture import Architecture

DATA_FILE = "__0_0.distcp"
BACKENDS_FILE = "metadata.json"
BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
# Each rank reads the whole of every chunk that it needs a part of.
CHUNK_BYTES = 64 << 20


def write_step(folder: Path, source: Safetensors, model: Architecture, advance: Advance) -> None:
    folder.mkdir()
    weights, metadata = weights_of(model), Metadata()
    shapes = megatron_shapes(weights)
    with contextlib.closing(Output(folder / DATA_FILE)) as output:

        def append(value: Any, tensor_bytes: Iterable[Rows]) -> Place:
            start = output.position
            write_archive(output, value, tensor_bytes)
            return Place(folder / DATA_FILE, start, output.position - start)

        for key in extra_state_keys(model):
            metadata.objects[key] = append([pickled_tensor("U8", (0,))], [])
        for weight in weights:
            first = source.tensors[weight.spans[0].name]
            tensor = metadata.tensors.setdefault(weight.key, ChunkedTensor(first.dtype, shapes[weight.key]))
            for rows in pieces(range(weight.rows), first.row_bytes, CHUNK_BYTES):
                offsets, sizes = (rows.start, *(0 for _ in weight.row_shape)), (len(rows), *weight.row_shape)
                if weight.layer is not None:
                    offsets, sizes = (weight.layer, *offsets), (1, *sizes)
                place = append(pickled_tensor(tensor.dtype, sizes), _gathered(source, weight, rows, advance))
                tensor.chunks.append(Chunk(offsets, sizes, place))
    arguments = instance("argparse", "Namespace", stored_arguments(model, str(source.folder)))
    with contextlib.closing(Output(folder / COMMON_FILE)) as output:
        # Below version 3, Megatron would reorder the QKV rows.
        write_archive(output, {"args": arguments, "checkpoint_version": 3.0, "iteration": 0})
    (folder / BACKENDS_FILE).write_text(json.dumps(BACKENDS), encoding="utf-8")
    write_metadata(folder, metadata)


def _gathered(source: Safetensors, weight: Weight, rows: range, advance: Advance) -> Iterator[Rows]:
    for span, _ in weight.spans_of(rows):
        for piece in pieces(span.rows, source.tensors[span.name].row_bytes):
            data = source.read(span.name, piece)
            yield data
            advance(data.nbytes)
