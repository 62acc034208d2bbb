"""Read the `pytorch_model*.bin` files of a model that was published before safetensors."""

from collections.abc import Iterator
from pathlib import Path

from rl_train_slime.checkpoints.blocks import Block, pieces
from rl_train_slime.checkpoints.torch_archive import MALFORMED, STORAGES, Place, StoredChunk, read_object
from rl_train_slime.errors import UserError, printable
from rl_train_slime.models.source import PICKLED_INDEX, ModelSource
from rl_train_slime.models.tensor_files import FLOAT_BYTES, Tensor

_DTYPES = {STORAGES[dtype]: dtype for dtype in FLOAT_BYTES}


class PickledWeights:
    def __init__(self, model: ModelSource) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._chunks: dict[str, StoredChunk] = {}
        for name in model.pickled_files():
            self._add(Path(model.location, name))
        if absent := model.weight_map(PICKLED_INDEX).keys() - self.tensors.keys():
            raise UserError(f"{model.location} lacks {printable(min(absent))}, which {PICKLED_INDEX} lists.")

    def _add(self, file: Path) -> None:
        try:
            place = Place(file, 0, file.stat().st_size)
            for name, saved in read_object(place).items():
                storage, _, shape, *_ = saved.arguments
                if not (isinstance(name, str) and all(type(size) is int and size >= 0 for size in shape)):
                    raise ValueError("a tensor has an impossible name or shape")
                self.tensors[name] = Tensor.of_floats(_DTYPES[storage.target[1].name], shape)
                self._chunks[name] = StoredChunk(place, self.tensors[name], name, saved)
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}. Download the model again.") from None
        except MALFORMED as error:
            raise UserError(
                f"{file} is not a whole archive of floating-point tensors ({printable(str(error))}). Download it "
                "again, or load the model in transformers and save it as safetensors."
            ) from None

    def blocks(self) -> Iterator[Block]:
        for name, tensor in self.tensors.items():
            for rows in pieces(range(tensor.rows), tensor.row_bytes):
                yield Block(name, rows, self._chunks[name].read(rows, tensor.row_bytes))
