"""Rows in CSV, as spreadsheets save it: with any common separator, and perhaps a title above the header."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence, Set

from rl_train_slime.data.reading import limits
from rl_train_slime.data.reading.records import BadRow, Record, folded
from rl_train_slime.data.reading.streams import Stream
from rl_train_slime.data.reading.text import NOT_UNICODE, decoded, has_bad_bytes, lines_of, too_long
from rl_train_slime.errors import UserError, some_of

_SEPARATORS = ",;\t|"
_LINES_SEARCHED_FOR_A_HEADER = 30


def csv_records(stream: Stream, columns: Set[str]) -> Iterator[Record | BadRow]:
    csv.field_size_limit(limits.ROW_CHARACTERS)
    lines, name = lines_of(decoded(stream), stream.name), stream.name
    top = list(itertools.islice(lines, _LINES_SEARCHED_FOR_A_HEADER))
    if not any(map(str.strip, top)):
        return
    header_line, separator = _find_header(top, columns)
    header = _cells(top[header_line - 1], separator)
    if repeated := [each for each, count in Counter(map(folded, filter(None, header))).items() if count > 1]:
        raise UserError(f"{name}, line {header_line} has several columns named {some_of(repeated)}. Rename them.")
    # A header with a space after each separator shows that the rows' spaces are padding too.
    is_padded = f"{separator} " in top[header_line - 1]
    rest = itertools.chain(top[header_line:], lines)
    reader = csv.reader(rest, delimiter=separator, strict=True, skipinitialspace=is_padded)
    number = header_line + 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if sorted(stripped) == sorted(header):
                header = stripped  # Files were joined, and their columns may be in another order.
            elif any(stripped):
                yield _record(header, cells, separator, name, f"line {number}")
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(name, number) from None
        # No later row can be trusted, since it is unknown where this one ends.
        raise UserError(f"{name}, line {number}: not valid CSV ({error}). Check this row's quotes.") from None


def _record(header: Sequence[str], cells: Sequence[str], separator: str, name: str, position: str) -> Record | BadRow:
    if any(map(has_bad_bytes, cells)):
        return BadRow(f"{name}, {position}", NOT_UNICODE)
    last_named = max(index for index, column in enumerate(header) if column or not index)
    if any(map(str.strip, cells[last_named + 1 :])):
        cause = f"{len(cells)} cells under {last_named + 1} columns; put quotes around text that has the separator"
        return BadRow(f"{name}, {position}", cause)
    values = {column: cell for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column}
    return Record(values, name, position, separator=separator)


def _find_header(top: Sequence[str], columns: Set[str]) -> tuple[int, str]:
    """The first line that names two of the columns, or else one, or else that has several cells."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        cells = list(filter(None, _cells(top[candidate[0] - 1], candidate[1])))
        named = {folded(cell).partition(".")[0] for cell in cells} & columns
        return min(len(named), 2), len(cells) > 1, -candidate[0], len(cells)

    return max(itertools.product(range(1, len(top) + 1), _SEPARATORS), key=merit)


def _cells(line: str, separator: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))] or [""]
    return [""]
