"""Write a large file at the disk's own speed."""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

QUEUED_WRITES = 8
UNSENT_BYTES = 32 << 20


class Output:
    """A thread writes while the caller reads on. A failed write is raised by a later `write`, or by `close`."""

    def __init__(self, path: Path) -> None:
        self.position = 0
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._thread = ThreadPoolExecutor(1)
        self._queued: deque[Future[None]] = deque()
        self._unsent = 0

    def write(self, data: bytes | memoryview) -> int:
        """At `position`. The caller must leave `data` as it is."""
        if len(self._queued) == QUEUED_WRITES:
            self._queued.popleft().result()
        self._queued.append(self._thread.submit(self._write, memoryview(data), self.position))
        self.position += len(data)
        return len(data)

    def _write(self, data: memoryview, position: int) -> None:
        self._unsent += len(data)
        while data:
            written = os.pwrite(self._descriptor, data, position)
            data, position = data[written:], position + written
        if self._unsent >= UNSENT_BYTES:  # So that the final sync has little to wait for.
            self._unsent = 0
            release_cache(self._descriptor)

    def close(self) -> None:
        self._thread.shutdown()
        os.close(self._descriptor)
        for write in self._queued:
            write.result()


def release_cache(descriptor: int) -> None:
    """Start writing the file's new pages, and forget those that are already on the disk."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
