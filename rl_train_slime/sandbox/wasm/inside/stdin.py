"""Makes standard input look like a redirected file. WASI gives only a stream, which has no size and cannot seek."""

import builtins
import functools
import io
import os
import stat
from typing import Any

_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_open, _read, _lseek, _fstat = builtins.open, os.read, os.lseek, os.fstat


@functools.cache
def _contents() -> io.BytesIO:
    """Return the whole input. Its position is that of descriptor 0."""
    return io.BytesIO(b"".join(iter(lambda: _read(0, 1 << 20), b"")))


class _File(io.RawIOBase):
    name, mode = 0, "rb"

    def fileno(self) -> int:
        return 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return _contents().readinto(buffer)

    def readall(self) -> bytes:
        return _contents().read()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if not offset and whence != os.SEEK_END and not _contents.cache_info().currsize:
            return 0  # Opening asks for the position, and must leave the stream to code that reads it in another way.
        return _contents().seek(offset, whence)


class _FileIO(io.FileIO):
    def __new__(cls, file: Any, *_: Any, **__: Any) -> Any:
        return _File() if file in (0, "/dev/stdin") else super().__new__(cls)


@functools.wraps(_open)
def _open_a_stream_too(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    if isinstance(file, str) and file in _STREAMS:
        file, closefd = _STREAMS[file], False
    if file != 0 or "r" not in mode:
        return _open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    if "b" in mode:
        return io.BufferedReader(_File()) if buffering else _File()
    return io.TextIOWrapper(io.BufferedReader(_File()), encoding, errors, newline)


def _status(fd: int) -> os.stat_result:
    if fd != 0:
        return _fstat(fd)
    return os.stat_result((stat.S_IFREG | 0o444, 0, 0, 1, 0, 0, len(_contents().getvalue()), 0, 0, 0))


def imitate_a_file() -> None:
    vars(builtins).update(open=_open_a_stream_too)
    vars(io).update(open=_open_a_stream_too, FileIO=_FileIO)
    vars(os).update(
        fstat=_status,
        read=lambda fd, size, /: _contents().read(size) if fd == 0 else _read(fd, size),
        lseek=lambda fd, offset, whence, /: _contents().seek(offset, whence) if fd == 0 else _lseek(fd, offset, whence),
    )
