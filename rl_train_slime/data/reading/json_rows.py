"""Rows in JSON: one on each line, in an array, one after another, or within one object."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Set
from typing import Any, TextIO

from rl_train_slime.data.reading import limits
from rl_train_slime.data.reading.numbers import TOO_MANY_DIGITS, has_too_many_digits
from rl_train_slime.data.reading.records import BadRow, Record, folded, is_too_deep
from rl_train_slime.data.reading.streams import Stream
from rl_train_slime.data.reading.text import NOT_UNICODE, decoded, first_character, has_bad_bytes, lines_of, too_long
from rl_train_slime.errors import UserError

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_LINE_BREAK = re.compile(r"[\r\n]\s*")
_CHUNK_CHARACTERS = 1 << 20
_LONGEST_TOKEN = 16  # An error this near the end of the buffer may only be a word or an escape that was cut in two.
_TOO_DEEP = f"nested too deeply; the limit is {limits.NESTING} levels"


def json_records(stream: Stream, columns: Set[str], longest_line: int | None = None) -> Iterator[Record | BadRow]:
    text, name = decoded(stream), stream.name
    if first_character(stream) == "[":
        return _Document(text, name).records(columns)
    lines = enumerate(lines_of(text, name, longest_line), start=1)
    number, line = next(((number, line) for number, line in lines if not line.isspace()), (0, ""))
    if line.strip() == "{" or (stream.suffix == ".json" and not line.rstrip().endswith("}")):
        return _Document(text, name, line, number).records(columns)
    return _one_on_each_line(itertools.chain([(number, line)], lines), name, columns)


def _one_on_each_line(lines: Iterable[tuple[int, str]], name: str, columns: Set[str]) -> Iterator[Record | BadRow]:
    for number, line in lines:
        if not line or line.isspace():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            yield BadRow(f"{name}, line {number}", f"not one JSON object ({error.msg}, column {error.pos + 1})")
        except (RecursionError, ValueError) as error:
            yield BadRow(f"{name}, line {number}", _limit_behind(error))
        else:
            yield from _records_in(value, line, name, f"line {number}", columns)


def _records_in(value: Any, text: str, name: str, position: str, columns: Set[str]) -> Iterator[Record | BadRow]:
    if has_bad_bytes(text):
        yield BadRow(f"{name}, {position}", NOT_UNICODE)
    elif not isinstance(value, dict):
        yield BadRow(f"{name}, {position}", "not a JSON object, which each row must be")
    elif is_too_deep(value, text):
        yield BadRow(f"{name}, {position}", _TOO_DEEP)
    elif has_too_many_digits(text):  # Python's own limit is only on integers.
        yield BadRow(f"{name}, {position}", TOO_MANY_DIGITS)
    elif wrapped := _wrapped_rows(value, columns):
        for number, row in enumerate(wrapped, start=1):
            yield from _records_in(row, "", name, f"item {number}", frozenset())
    else:
        yield Record(value, name, position, text or None)


def _wrapped_rows(value: dict[str, Any], columns: Set[str]) -> list[Any]:
    """The rows of `{"data": [rows]}`, of `{id: row}`, or of `{column: {index: cell}}`, which is pandas' default."""

    def is_row(each: Any) -> bool:
        return isinstance(each, dict) and any(folded(key) in columns for key in each)

    if not columns:
        return []
    if is_row(value):
        return _transposed(value)
    if lists := [each for each in value.values() if isinstance(each, list) and each and is_row(each[0])]:
        return lists[0] if len(lists) == 1 else []
    return list(value.values()) if all(map(is_row, value.values())) else []


def _transposed(table: dict[str, Any]) -> list[dict[str, Any]]:
    first = next(iter(table.values()))
    is_indexed = isinstance(first, dict) and all(map(str.isdecimal, first))
    if not (is_indexed and all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in table.values())):
        return []
    return [{column: cells[index] for column, cells in table.items()} for index in first]


def _limit_behind(error: Exception) -> str:
    return _TOO_DEEP if isinstance(error, RecursionError) else TOO_MANY_DIGITS


class _Document:
    """Holds one row at a time, since an array can be gigabytes long. After a syntax error no row can be trusted."""

    def __init__(self, text: TextIO, name: str, start: str = "", line: int = 1) -> None:
        self._text, self._name, self._line = text, name, line
        self._buffer, self._at = start, 0

    def records(self, columns: Set[str]) -> Iterator[Record | BadRow]:
        while self._peek():
            if not self._take("["):
                yield from self._row("", columns)
                continue
            for number in itertools.count(1):
                if self._take("]"):
                    break
                yield from self._row(f" (item {number})", columns)
                if not self._take(",") and self._peek() != "]":
                    raise self._invalid("Expecting ',' or ']'" if self._peek() else "the array never ends")

    def _row(self, item: str, columns: Set[str]) -> Iterator[Record | BadRow]:
        self._peek()
        position = f"line {self._line}{item}"
        value, end = self._decode()
        text = self._buffer[self._at : end]
        self._move_to(end)
        return _records_in(value, _LINE_BREAK.sub(" ", text), self._name, position, columns)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < _LONGEST_TOKEN
                if not (may_be_cut and self._read_more()):
                    if not self._buffer[error.pos :].strip():  # The last line may be blank, so name the row's first.
                        raise self._invalid("the file ends before this row does") from None
                    self._move_to(error.pos)
                    raise self._invalid(error.msg) from None
            except (RecursionError, ValueError) as error:
                raise UserError(f"{self._name}, line {self._line}: {_limit_behind(error)}.") from None

    def _peek(self) -> str:
        """The next character that is not a space. Empty at the end."""
        while True:
            self._move_to(space.end() if (space := _SPACE.match(self._buffer, self._at)) else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > limits.ROW_CHARACTERS:
            raise too_long(self._name, self._line)
        if more := self._text.read(min(max(held, _CHUNK_CHARACTERS), limits.ROW_CHARACTERS + 1 - held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str) -> UserError:
        return UserError(f"{self._name}, line {self._line}: not valid JSON ({cause}). Repair it, or download it again.")
