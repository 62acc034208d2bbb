"""A job and its report, as two files in memory.

The fork server passes their descriptors on and never reads them. So nothing of any job is in the memory that a guest
inherits.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

from rl_train_slime.sandbox import kernel

MAX_REPORT_BYTES = 1 << 20
_SEAL_BYTES = 32
_HEADER_BYTES = _SEAL_BYTES + 8


class Papers:
    """Each line of the report starts with a random seal, so that a blind write to its descriptor forges nothing."""

    def __init__(self, job_file: int, report_file: int) -> None:
        self.descriptors = job_file, report_file
        self._job_file, self._report_file = self.descriptors
        header = os.pread(job_file, _HEADER_BYTES, 0)
        self._seal, self._job_bytes = header[:_SEAL_BYTES], int.from_bytes(header[_SEAL_BYTES:])
        self._write, self._encode = os.write, json.JSONEncoder().encode  # The job may patch these modules.

    @classmethod
    def of(cls, job: Any, text: str) -> "Papers":
        encoded, seal = json.dumps(job).encode(), os.urandom(_SEAL_BYTES // 2).hex().encode()
        parts = [seal, len(encoded).to_bytes(8), encoded, text.encode(errors="surrogatepass")]
        job_file = kernel.memory_file(b"job")
        try:
            if os.writev(job_file, parts) != sum(map(len, parts)):
                raise OSError("the job does not fit in memory")
            return cls(job_file, kernel.memory_file(b"report"))
        except BaseException:
            os.close(job_file)
            raise

    def job(self) -> Any:
        return json.loads(os.pread(self._job_file, self._job_bytes, _HEADER_BYTES).decode())

    def text(self) -> str:
        start = _HEADER_BYTES + self._job_bytes
        return os.pread(self._job_file, os.fstat(self._job_file).st_size - start, start).decode(errors="surrogatepass")

    def encoded(self) -> tuple[bytes, bytes]:
        """The job and the text, for passing on unread."""
        both = os.pread(self._job_file, os.fstat(self._job_file).st_size - _HEADER_BYTES, _HEADER_BYTES)
        return both[: self._job_bytes], both[self._job_bytes :]

    def record(self, kind: str, value: Any) -> None:
        self._write(self._report_file, b"\n%b%b\n" % (self._seal, self._encode([kind, value]).encode()))

    def is_overfull(self) -> bool:
        return os.fstat(self._report_file).st_size > MAX_REPORT_BYTES

    def records(self) -> Iterator[tuple[str, Any]]:
        size = min(os.fstat(self._report_file).st_size, MAX_REPORT_BYTES)
        for line in os.pread(self._report_file, size, 0).split(b"\n"):
            if line.startswith(self._seal):
                try:
                    kind, value = json.loads(line.removeprefix(self._seal).decode())
                except (ValueError, TypeError, RecursionError):
                    continue  # The judge was stopped in the middle of this line.
                yield kind, value

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
