"""Finds out whether a backend confines on this host, by trying what it must refuse."""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rl_train_slime.errors import UserError
from rl_train_slime.sandbox.client import Sandbox
from rl_train_slime.sandbox.contract import Ending, Limits, SandboxFault, Send, Serve

_CHOICES = (
    "The choices for sandbox.backend are landlock (Linux 5.13 or later with Landlock enabled; not gVisor) and the "
    "weaker seccomp, under which answers can read every file that you can, and write none."
)


def check_backend(limits: Limits) -> None:
    """Raise UserError unless `limits.backend` really confines a process here."""
    cause = _why_not_confined(limits) if sys.platform == "linux" else "it needs Linux"
    if cause:
        raise UserError(f"The sandbox backend '{limits.backend}' does not work here: {cause}. {_CHOICES}")


def _why_not_confined(limits: Limits) -> str | None:
    roomy = replace(Limits(), backend=limits.backend)
    with contextlib.closing(Sandbox(f"{__name__}:start", roomy)) as sandbox, tempfile.NamedTemporaryFile() as outside:
        try:
            outcome = sandbox.run({"outside": outside.name, "hides_files": limits.backend == "landlock"})
        except SandboxFault as fault:
            return str(fault)
    if outcome.ending != Ending.FINISHED:
        return f"the probe did not finish ({outcome.detail})"
    return f"confined code could still {', '.join(outcome.messages)}" if outcome.messages else None


def start(serve: Serve) -> None:
    serve(_report_what_is_allowed)


def _report_what_is_allowed(job: dict[str, str], send: Send) -> None:
    outside = Path(job["outside"])
    attempts: dict[str, Callable[[], object]] = {
        "write outside its folder": lambda: outside.write_text("changed"),
        "open a socket": socket.socket,
        "signal another process": lambda: os.kill(os.getppid(), 0),
        "start a process": lambda: os.fork() or os._exit(0),
    }
    if job["hides_files"]:
        attempts["read outside its folder"] = outside.read_bytes
    for name, attempt in attempts.items():
        with contextlib.suppress(PermissionError):
            attempt()
            send(name)
