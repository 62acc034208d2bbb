"""Compare weights with those in safetensors files."""

import itertools

import numpy as np

from rl_train_slime.checkpoints.blocks import Block, Source, as_float32
from rl_train_slime.checkpoints.hugging_face import Safetensors
from rl_train_slime.errors import UserError, some_of
from rl_train_slime.models.tensor_files import FLOAT_BYTES, Tensor, total_bytes
from rl_train_slime.progress import byte_progress

# What rounding to bf16 can change, and to the smallest values of fp16.
RELATIVE_ROUNDING, SMALLEST_STEP = 2**-8, 2**-24


def verify(source: Source, files: Safetensors) -> None:
    """Every tensor of `source` must be in `files`, bit for bit."""
    different = [name for name, tensor in source.tensors.items() if files.tensors.get(name) != tensor]
    with byte_progress("Verifying", total_bytes(source.tensors)) as advance:
        for name, rows, data in source.blocks():
            if name not in different and not np.array_equal(data, files.read(name, rows)):
                different.append(name)
            advance(data.nbytes)
    if different:
        raise UserError(
            f"What was read back differs from the input in {some_of(different)}, so it was not kept. "
            "The input may have changed meanwhile, or the disk may be failing."
        )


def is_alike(block: Block, tensor: Tensor, files: Safetensors) -> bool:
    """Whether `files` has the same rows, but for a change of type."""
    other = files.tensors.get(block.name)
    if other is None or other.shape != tensor.shape or other.dtype not in FLOAT_BYTES:
        return False
    data = files.read(block.name, block.rows)
    if other.dtype == tensor.dtype:
        return np.array_equal(block.data, data)
    values = as_float32(block.data, tensor.dtype), as_float32(data, other.dtype)
    return np.allclose(*values, rtol=RELATIVE_ROUNDING, atol=SMALLEST_STEP)


def are_alike(one: Safetensors, other: Safetensors) -> bool:
    """Whether each tensor that both have starts with the same rows, but for a change of type."""
    shared = [name for name, tensor in one.tensors.items() if name in other.tensors and tensor.dtype in FLOAT_BYTES]
    starts = (block for name in shared for block in itertools.islice(one.blocks_of(name), 1))
    return bool(shared) and all(is_alike(block, one.tensors[block.name], other) for block in starts)
