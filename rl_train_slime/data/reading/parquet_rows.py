"""Rows in parquet, a few at a time, however large the file's row groups are."""

from collections.abc import Iterator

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
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
            for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                # Some writers do not mark their strings as text.
                texts = {key: value.decode(errors="replace") for key, value in values.items() if type(value) is bytes}
                yield Record(values | texts, stream.name, f"row {number}")
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise UserError(f"{stream.name} is damaged or cut short, and is no parquet file: {error}") from None
