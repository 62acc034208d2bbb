"""Forks one child, watches it to its end, and says how it ended."""

import json
import os
import select
import signal
import time
from pathlib import Path
from typing import Any

from rl_train_slime.sandbox import child, scratch
from rl_train_slime.sandbox.contract import Ending, Handler, Outcome, SandboxFault

_TICK_SECONDS = 0.05
_MAX_REPORT_BYTES = 1 << 20
_MAX_THREADS = 64

Stop = tuple[Ending, str]


class CallerGone(Exception):
    """The process that wants the outcomes has closed the sandbox or died."""


class Caller:
    """The process that the fork server works for. It sends a job only after the last outcome."""

    def __init__(self, descriptor: int, pid: int) -> None:
        self.descriptor = descriptor
        self._pid = pid

    def wait_for(self, descriptor: int, seconds: float) -> bool:
        """Whether `descriptor` became readable in time."""
        ready, _, _ = select.select([descriptor, self.descriptor], [], [], seconds)
        hung_up = descriptor != self.descriptor and self.descriptor in ready
        # A fork of the caller can hold the connection open after the caller's death.
        if hung_up or os.getppid() != self._pid:
            raise CallerGone
        return descriptor in ready


def run_job(handler: Handler, job: Any, confinement: child.Confinement, caller: Caller) -> Outcome:
    seal, report = os.urandom(16).hex(), bytearray()
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        child.live(confinement, writer, seal, handler, job)
    try:
        os.close(writer)
        stop = _watch(pid, reader, report, confinement, caller)
    finally:
        os.kill(pid, signal.SIGKILL)  # A child that is already exiting keeps its own status.
        _, status, usage = os.wait4(pid, 0)
        os.close(reader)
        scratch.empty(confinement.scratch)

    records = _sealed_records(report, seal)
    if "confined" not in records:
        raise SandboxFault(f"the child could not be confined: {records.get('unconfined', ['it died'])[0]}")
    code, limit = os.waitstatus_to_exitcode(status), confinement.limits.cpu_seconds
    if code == -signal.SIGPROF or usage.ru_utime + usage.ru_stime >= limit:
        stop = Ending.TIMEOUT, f"used more than {limit:g} s of CPU time"
    ending, detail = stop or _own_ending(records, code)
    return Outcome(ending, records.get("message", []), detail)


def _watch(pid: int, reader: int, report: bytearray, confinement: child.Confinement, caller: Caller) -> Stop | None:
    """Fill `report` until the child ends, or say why it must be stopped."""
    started = checked = time.monotonic()
    while True:
        if caller.wait_for(reader, _TICK_SECONDS):
            if not (chunk := os.read(reader, 1 << 16)):
                return None
            report += chunk
            if len(report) > _MAX_REPORT_BYTES:
                return Ending.ABORTED, "reported too much"
        if (now := time.monotonic()) - checked >= _TICK_SECONDS:
            checked = now
            if stop := _broken_cap(pid, now - started, confinement):
                return stop


def _broken_cap(pid: int, seconds: float, confinement: child.Confinement) -> Stop | None:
    """The caps that no resource limit can enforce. The kernel's cap on threads does not bind root."""
    if seconds > confinement.limits.wall_seconds:
        return Ending.TIMEOUT, f"was still waiting after {confinement.limits.wall_seconds:g} s"
    if Path(f"/proc/{pid}/task").stat().st_nlink - 2 > _MAX_THREADS:
        return Ending.ABORTED, f"ran more than {_MAX_THREADS} threads"
    if scratch.is_overfull(confinement.scratch):
        return Ending.ABORTED, "filled its scratch folder"
    return None


def _sealed_records(report: bytearray, seal: str) -> dict[str, list[Any]]:
    records: dict[str, list[Any]] = {}
    for line in report.decode(errors="replace").split("\n"):
        if line.startswith(seal):
            try:
                kind, value = json.loads(line.removeprefix(seal))
                records.setdefault(kind, []).append(value)
            except (ValueError, TypeError, RecursionError):
                continue  # The child was stopped in the middle of this line.
    return records


def _own_ending(records: dict[str, list[Any]], code: int) -> Stop:
    match records.get("ended"):
        case [[str(ending), str(detail)]] if ending in list(Ending):
            return Ending(ending), detail
    if code == -signal.SIGKILL:
        raise SandboxFault("the child was killed from outside, perhaps because the host is out of memory")
    if code < 0:
        return Ending.ABORTED, f"was ended by a signal: {signal.strsignal(-code)}"
    return Ending.ABORTED, f"exited early, with status {code}"
