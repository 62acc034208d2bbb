"""Bytes as numbered lines of text."""

import io
import json
import re
from collections.abc import Iterator
from typing import TextIO

from rl_train_slime.data.reading import limits
from rl_train_slime.data.reading.streams import Stream
from rl_train_slime.errors import UserError

NOT_UNICODE = "not UTF-8 or UTF-16 text; save the file as UTF-8"
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def decoded(stream: Stream) -> TextIO:
    """A byte that is no character is kept, so that `has_bad_bytes` can blame its row."""
    return io.TextIOWrapper(stream.file, encoding=json.detect_encoding(stream.start), errors="surrogateescape")


def first_character(stream: Stream) -> str:
    return stream.start.decode(json.detect_encoding(stream.start), errors="ignore").lstrip()[:1]


def has_bad_bytes(text: str) -> bool:
    return not text.isascii() and bool(_UNDECODED_BYTE.search(text))


def lines_of(text: TextIO, name: str, longest: int | None = None) -> Iterator[str]:
    most = longest or limits.ROW_CHARACTERS
    for number, line in enumerate(iter(lambda: text.readline(most + 1), ""), start=1):
        if len(line) > most:
            raise too_long(name, number, most)
        yield line.removeprefix("\ufeff")  # Files that were joined have one at each seam.


def too_long(name: str, line: int, most: int | None = None) -> UserError:
    most = most or limits.ROW_CHARACTERS
    return UserError(f"{name}, line {line} is longer than {most:,} characters, the limit for a row.")
