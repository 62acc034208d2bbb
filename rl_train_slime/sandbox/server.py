"""The fork server: a warm interpreter that never runs a job itself. Jobs and outcomes are lines of JSON."""

import gc
import json
import os
import pkgutil
import signal
import socket
import sys
from pathlib import Path
from typing import Any, NoReturn

from rl_train_slime.sandbox import landlock, scratch
from rl_train_slime.sandbox.child import Confinement
from rl_train_slime.sandbox.contract import Handler, Limits, SandboxFault
from rl_train_slime.sandbox.supervisor import Caller, CallerGone, run_job


class _Server:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._entry: str = settings["entry"]
        self._limits = Limits(**settings["limits"])
        self._scratch = Path.cwd()
        connection = socket.socket(fileno=os.dup(0))
        self._stream = connection.makefile("rwb")
        self._caller = Caller(connection.fileno(), settings["caller"])

    def start(self) -> NoReturn:
        try:
            pkgutil.resolve_name(self._entry)(self._serve)
            raise SandboxFault(f"{self._entry} returned without serving")
        except BaseException as error:
            self._exit(error)

    def _serve(self, handler: Handler) -> NoReturn:
        try:
            _forget_other_import_paths()
            confinement = Confinement(self._limits, self._scratch)
            gc.freeze()  # Otherwise each child's first collection copies every page.
            while True:
                outcome = run_job(handler, self._next_job(), confinement, self._caller)
                self._reply(vars(outcome))
        except BaseException as error:  # Never unwind into the entry function, which might swallow it.
            self._exit(error)

    def _next_job(self) -> Any:
        while not self._caller.wait_for(self._caller.descriptor, seconds=1):
            pass
        if not (line := self._stream.readline()):
            raise CallerGone
        return json.loads(line)

    def _reply(self, value: dict[str, Any]) -> None:
        self._stream.write(json.dumps(value).encode() + b"\n")
        self._stream.flush()

    def _exit(self, error: BaseException) -> NoReturn:
        try:
            scratch.remove(self._scratch)
            self._reply({"fault": str(error) if isinstance(error, SandboxFault) else repr(error)})
        finally:
            os._exit(0)


def _forget_other_import_paths() -> None:
    """Confined code can read only the Python installation, so it should look nowhere else."""
    installed = landlock.python_folders()
    sys.path[:] = [entry for entry in sys.path if any(map(Path(entry).resolve().is_relative_to, installed))]


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the scratch folder is removed.
    # The caller may ignore or block signals that the limits rely on, and a new process inherits that.
    for needed in (signal.SIGCHLD, signal.SIGPROF):
        signal.signal(needed, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _Server(json.loads(sys.argv.pop())).start()
