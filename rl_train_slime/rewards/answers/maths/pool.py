"""The caller's side of the workers: one for each thread that is comparing, started when it is first needed."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rl_train_slime.rewards.answers.final_answer import UnreadableLabel
from rl_train_slime.rewards.contract import GraderFault, Status
from rl_train_slime.sandbox import Limits
from rl_train_slime.sandbox.client import clean_environment

READY, LABEL_READ, RETIRING = "ready", "label read", "retiring"
"""A worker says the first once. For each job it says the second, then a status, then the first or the third."""

_BOOTSTRAP = """
import json, sys
settings = json.loads(sys.argv[1])
sys.path[:] = settings.pop("path")
from rl_train_slime.rewards.answers.maths.worker import main
main(**settings)
"""
_SILENCE_SECONDS = 300
_SILENCE_A_CPU_SECOND = 30  # Only a worker that is stopped or starved gets there, and that is no verdict.


class Pool:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # The kernel ends a worker with the thread that started it, so that thread must outlive every caller's.
        self._starter = ThreadPoolExecutor(1, "math-starter")
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._closed = False

    def compare(self, label: str, answer: str) -> Status:
        """Raises GraderFault if there is no verdict."""
        worker = self._borrow()
        try:
            return worker.compare(label, answer)
        except OSError as error:
            raise GraderFault(f"the maths worker did not answer: {error}") from error
        finally:
            self._give_back(worker)

    def close(self) -> None:
        """Calls that are under way raise GraderFault."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().stop()
            for worker in self._busy:
                worker.process.kill()
        self._starter.shutdown()

    def _borrow(self) -> "_Worker":
        with self._lock:
            if self._closed:
                raise GraderFault("the grader is closed")
            while self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().stop()
            try:
                worker = self._idle.pop() if self._idle else self._starter.submit(_Worker, self._limits).result()
            except OSError as error:
                raise GraderFault(f"the maths worker did not start: {error}") from error
            self._busy.add(worker)
            return worker

    def _give_back(self, worker: "_Worker") -> None:
        with self._lock:
            self._busy.remove(worker)
            if worker.is_ready and not self._closed:
                self._idle.append(worker)
                return
        worker.stop()


class _Worker:
    def __init__(self, limits: Limits) -> None:
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).absolute().parents[4])]
        settings = {"path": path, "parent": os.getpid(), "seconds": limits.cpu_seconds, "memory_mb": limits.memory_mb}
        near_end, far_end = socket.socketpair()
        with near_end, far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(settings)],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                env=clean_environment(Path(os.devnull)),
                start_new_session=True,  # Ctrl-C is for the caller, which then closes the pool.
            )
            near_end.settimeout(_SILENCE_SECONDS + _SILENCE_A_CPU_SECOND * limits.cpu_seconds)
            self._lines = near_end.makefile("rw", encoding="utf-8")  # It keeps the socket open.
        self.is_ready = False

    def compare(self, label: str, answer: str) -> Status:
        if not self.is_ready and (greeting := self._line()) != READY:
            raise GraderFault(f"the maths worker did not start: {greeting or self._ending()}")
        self.is_ready = False
        print(json.dumps([label, answer]), file=self._lines, flush=True)
        is_label_read = self._line() == LABEL_READ
        if status := self._line():
            self.is_ready = self._line() == READY
            return Status(status)
        if self.process.wait() != -signal.SIGPROF:
            raise GraderFault(f"the maths worker died: {self._ending()}")
        if not is_label_read:
            raise UnreadableLabel(label, "an answer that can be worked out within sandbox.cpu_seconds")
        return Status.TIMEOUT

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):  # It flushes what a dead worker never read.
            self._lines.close()

    def _line(self) -> str:
        """Empty once the worker is gone."""
        return self._lines.readline().strip()

    def _ending(self) -> str:
        code = self.process.wait()
        return f"{signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
