"""One confined process, as the fork server sees it."""

import contextlib
import os
import signal
import time
from pathlib import Path

_CPU_CLOCK_OF_A_PROCESS = 2


class Child:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._seconds_before = 0.0
        self._final_seconds = 0.0
        self.status: int | None = None
        """Once it has ended: its exit status, or minus the signal that ended it."""

    def restart_clock(self) -> None:
        self._seconds_before += self.cpu_seconds()

    def cpu_seconds(self) -> float:
        if self.status is not None:
            return self._final_seconds - self._seconds_before
        return time.clock_gettime(~self._pid << 3 | _CPU_CLOCK_OF_A_PROCESS) - self._seconds_before

    def activity(self) -> tuple[bool, int]:
        """Whether any of its threads is running or waiting only for a core or the disk, and their number."""
        states = []
        for thread in Path(f"/proc/{self._pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # That thread has just ended.
                states.append((thread / "stat").read_bytes().rpartition(b") ")[2][:1])
        return b"R" in states or b"D" in states, len(states)

    def has_ended(self) -> bool:
        return self.status is not None or self._collect(os.WNOHANG)

    def kill(self) -> None:
        if self.status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._collect(0)

    def _collect(self, options: int) -> bool:
        pid, status, usage = os.wait4(self._pid, options)
        if pid:
            self.status, self._final_seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
        return bool(pid)
