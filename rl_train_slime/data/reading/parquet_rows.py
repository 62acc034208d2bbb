"""Rows in parquet, one at a time, however large the file's row groups are.

pyarrow unpacks a page whole, and copies a dictionary page once more. No option of its reader avoids either.
"""

import contextlib
import io
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rl_train_slime.data.reading.records import BadRow, Record
from rl_train_slime.data.reading.streams import Stream, seekable
from rl_train_slime.errors import UserError

_CATEGORY_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


def parquet_records(stream: Stream) -> Iterator[Record | BadRow]:
    import pyarrow  # Slow to import.
    import pyarrow.parquet

    with seekable(stream) as file:
        try:
            open_table = partial(pyarrow.parquet.ParquetFile, file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            open_table = partial(open_table, metadata=_without_categories(open_table()))
            schema = open_table().schema_arrow
            maps = [field.name for field in schema if pyarrow.types.is_map(field.type)]
            categories = [field.name for field in schema if pyarrow.types.is_dictionary(field.type)]
            for number, values in enumerate(_rows(open_table, schema.names, categories), start=1):
                values |= {name: dict(values[name] or ()) for name in maps}
                yield Record({key: _as_text(value) for key, value in values.items()}, stream.name, f"row {number}")
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise UserError(f"{stream.name} is damaged or cut short, and is no parquet file: {error}") from None


def _without_categories(table: Any) -> Any:
    """The file's metadata, with categorical columns as plain ones, which take under half the memory to read.

    None if there are none, or if pyarrow would lay the columns out in another way than the file's writer did.
    """
    import pyarrow.parquet

    schema, footer = table.schema_arrow, io.BytesIO()
    fields = [
        each.with_type(each.type.value_type) if pyarrow.types.is_dictionary(each.type) else each for each in schema
    ]
    if fields == list(schema):
        return None
    pyarrow.parquet.write_metadata(pyarrow.schema(fields), footer)
    metadata = pyarrow.parquet.read_metadata(footer)
    if not metadata.schema.equals(table.schema):
        return None
    metadata.append_row_groups(table.metadata)
    return metadata


def _rows(open_table: Callable[[], Any], names: list[str], categories: list[str]) -> Iterator[dict[str, Any]]:
    """Read one row at a time, since the metadata gives only mean sizes, and any row may be a large one."""

    def read(columns: list[str] | None, batch_rows: int) -> Iterator[dict[str, Any]]:
        # A reader has one batch size, so each size needs its own.
        for batch in open_table().iter_batches(batch_rows, columns=columns, use_threads=False):
            for index in range(len(batch)):
                yield from batch.slice(index, 1).to_pylist()

    if not categories:
        return read(None, 1)
    # Each batch of a categorical column copies all of its values, which for single rows would take quadratic time.
    others = [name for name in names if name not in categories]
    parts = [read(categories, _CATEGORY_BATCH_ROWS), *([read(others, 1)] if others else [])]
    return ({name: row[name] for name in names} for row in map(ChainMap, *parts))


def _as_text(value: Any) -> Any:
    """Some writers do not mark their strings as text. Other bytes, such as an image's, stay as they are."""
    if type(value) is bytes:
        with contextlib.suppress(UnicodeError):
            return value.decode()
    return value
