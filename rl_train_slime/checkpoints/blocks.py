"""Tensors as streams of rows, so that memory does not depend on a model's size."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rl_train_slime.errors import UserError
from rl_train_slime.models.tensor_files import Tensor

# Small enough to stay in the processor's cache between its read, its checksum and its write.
BLOCK_BYTES = 4 << 20
Rows = NDArray[np.uint8]
"""The bytes of each row, since numpy has no bf16."""
Advance = Callable[[int], None]
"""Told of each block's size in bytes."""


class Block(NamedTuple):
    name: str
    rows: range
    data: Rows


class Source(Protocol):
    """A model's weights under their Hugging Face names."""

    @property
    def tensors(self) -> Mapping[str, Tensor]: ...

    def blocks(self) -> Iterator[Block]:
        """Every row once, in any order."""


def pieces(rows: range, row_bytes: int, limit: int | None = None) -> Iterator[range]:
    step = max(1, (limit or BLOCK_BYTES) // max(1, row_bytes))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def read_rows(file: Path, start: int, rows: int, row_bytes: int) -> Rows:
    data = np.empty((rows, row_bytes), np.uint8)
    with file.open("rb") as stream:
        stream.seek(start)
        if stream.readinto(data.reshape(-1).data) != data.nbytes:
            raise UserError(f"{file} became shorter while it was being read.")
        if hasattr(os, "posix_fadvise") and data.nbytes:
            # The next block is likely to follow, and the disk can fetch it while this one is handled.
            os.posix_fadvise(stream.fileno(), start + data.nbytes, 2 * data.nbytes, os.POSIX_FADV_WILLNEED)
    return data


def as_float32(data: Rows, dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":  # The upper half of a float32.
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view({"F16": "<f2", "F32": "<f4"}[dtype]).astype(np.float32)
