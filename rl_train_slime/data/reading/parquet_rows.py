"""Rows in parquet, a few at a time, however large the file's row groups are."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rl_train_slime.data.reading.records import BadRow, Record
from rl_train_slime.data.reading.streams import Stream, seekable
from rl_train_slime.errors import UserError

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


def parquet_records(stream: Stream) -> Iterator[Record | BadRow]:
    import pyarrow  # Slow to import.
    import pyarrow.parquet

    with seekable(stream) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            maps = [field.name for field in table.schema_arrow if pyarrow.types.is_map(field.type)]
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
            for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                values |= {name: dict(values[name] or ()) for name in maps}
                yield Record({key: _as_text(value) for key, value in values.items()}, stream.name, f"row {number}")
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise UserError(f"{stream.name} is damaged or cut short, and is no parquet file: {error}") from None


def _as_text(value: Any) -> Any:
    """Some writers do not mark their strings as text. Other bytes, such as an image's, stay as they are."""
    if type(value) is bytes:
        with contextlib.suppress(UnicodeError):
            return value.decode()
    return value
