"""The life of one forked child: give up everything, do the job, report, exit."""

import json
import math
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from rl_train_slime.sandbox import kernel, landlock, seccomp
from rl_train_slime.sandbox.contract import Ending, Handler, Limits, Send

_REPORT_DESCRIPTOR = 3
_MAX_FILE_BYTES = 16 << 20
_MAX_OPEN_FILES = 64


class Confinement:
    """Everything that a child gives up. The costly parts are prepared once, before any fork."""

    def __init__(self, limits: Limits, scratch: Path) -> None:
        self.limits = limits
        self.scratch = scratch
        self._server = os.getpid()
        self._files = None if limits.backend == "seccomp" else landlock.Ruleset(scratch)
        self._calls = seccomp.Filter(may_write=self._files is not None, report_descriptor=_REPORT_DESCRIPTOR)

    def enter(self, report_pipe: int) -> None:
        kernel.drop_privileges()
        kernel.die_with(self._server)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.chdir(self.scratch)
        sys.path.append(str(self.scratch))  # Never in the server, which must not import what a child wrote.
        address_space = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        if self._files:
            self._files.enforce()
        _keep_only(report_pipe)
        _lower_limit(resource.RLIMIT_AS, address_space + (self.limits.memory_mb << 20))
        _lower_limit(resource.RLIMIT_FSIZE, _MAX_FILE_BYTES)
        _lower_limit(resource.RLIMIT_NOFILE, _MAX_OPEN_FILES)
        _lower_limit(resource.RLIMIT_CORE, 0)
        # The timer is exact but can be switched off. The limit counts whole seconds and cannot.
        signal.setitimer(signal.ITIMER_PROF, self.limits.cpu_seconds)
        _lower_limit(resource.RLIMIT_CPU, math.ceil(self.limits.cpu_seconds) + 1)
        self._calls.enforce()


def live(confinement: Confinement, report_pipe: int, seal: str, handler: Handler, job: Any) -> NoReturn:
    """Each line of the report starts with `seal`, so that a blind write to the pipe forges nothing."""
    write, encode, leave = os.write, json.JSONEncoder().encode, os._exit  # The job may patch these modules.

    def report(kind: str, value: Any) -> None:
        line = f"\n{seal}{encode([kind, value])}\n".encode()
        while line:
            line = line[write(_REPORT_DESCRIPTOR, line) :]

    try:
        try:
            confinement.enter(report_pipe)
        except BaseException as error:
            os.dup2(report_pipe, _REPORT_DESCRIPTOR)
            report("unconfined", repr(error))
        else:
            report("confined", None)
            report("ended", _do(handler, job, lambda message: report("message", message)))
    finally:
        leave(0)


def _do(handler: Handler, job: Any, send: Send) -> tuple[Ending, str]:
    try:
        handler(job, send)
    except MemoryError:
        return Ending.MEMORY, "ran out of memory"
    except BaseException as error:
        return Ending.ABORTED, f"{type(error).__name__}: {error}"[:500]
    return Ending.FINISHED, ""


def _keep_only(report_pipe: int) -> None:
    """Close what the fork server had open. Printed output is discarded, and input is empty."""
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.dup2(report_pipe, _REPORT_DESCRIPTOR)
    # A new descriptor takes the lowest free number, and the server opens none after these two.
    os.closerange(_REPORT_DESCRIPTOR + 1, max(null, report_pipe, _MAX_OPEN_FILES) + 1)


def _lower_limit(kind: int, value: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(kind, (value, value))
