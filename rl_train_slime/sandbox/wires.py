"""The pipes between a judge and a guest that are processes."""

import contextlib
import os
import select
from collections.abc import Callable, Mapping

from rl_train_slime.sandbox.contract import SAID_BYTES, Ran

INCOMING, OUTGOING = 3, 4
"""A guest's descriptors."""

_CHUNK_BYTES = 1 << 16
_read, _write = os.read, os.write  # Bound now, since the answer may patch the module for reasons of its own.

Start = Callable[[Mapping[int, int]], None]


class Descriptors:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def read(self, limit: int) -> bytes:
        return _read(self._incoming, limit)

    def write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[_write(self._outgoing, unsent) :]

    def stop_reading(self) -> None:
        os.close(self._incoming)
        self._incoming = -1

    def close(self) -> None:
        if self._incoming >= 0:
            self.stop_reading()
        os.close(self._outgoing)


def connect(start: Start, streams: Mapping[int, int]) -> Descriptors:
    (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
    start({**streams, INCOMING: theirs_in, OUTGOING: theirs_out})
    return Descriptors(ours_in, ours_out)


def run_to_its_end(start: Start, wait: Callable[[], int], orders: bytes, given: bytes, limit: int) -> Ran | None:
    (stdin, feed), (printed, stdout) = os.pipe(), os.pipe()
    wire = connect(start, {0: stdin, 1: stdout})
    try:
        with contextlib.suppress(OSError):  # Its status will say why.
            wire.write(orders)
        output = _converse(feed, given, printed, limit)
        return None if output is None else Ran(wait(), bytes(output), wire.read(SAID_BYTES))
    finally:
        wire.close()
        os.close(printed)


def _converse(feed: int, given: bytes, printed: int, limit: int) -> bytearray | None:
    """Write and read at once, or each side could wait for the other. Closes `feed`. None past the limit."""
    os.set_blocking(feed, False)
    unsent, output, feeding, reading = memoryview(given), bytearray(), [feed], [printed]
    try:
        while reading or feeding:
            readable, writable, _ = select.select(reading, feeding, [])
            if writable:
                try:
                    unsent = unsent[os.write(feed, unsent[:_CHUNK_BYTES]) :]
                except BrokenPipeError:  # A program need not read all of its input.
                    unsent = unsent[:0]
                if not unsent:
                    os.close(feeding.pop())
            if readable:
                output += (chunk := os.read(printed, _CHUNK_BYTES))
                reading = reading if chunk else []
                if len(output) > limit:
                    return None
        return output
    finally:
        if feeding:
            os.close(feed)
