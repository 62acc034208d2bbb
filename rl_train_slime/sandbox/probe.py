"""Finds out whether a backend confines on this host, by trying what it must refuse."""

import contextlib
import sys
import tempfile

from rl_train_slime.errors import UserError
from rl_train_slime.sandbox.client import Sandbox
from rl_train_slime.sandbox.contract import Limits, SandboxFault, Serve

RUN_SOURCE = f"{__name__}:run_source"
_CHOICES = (
    "The choices for sandbox.backend are landlock (Linux 5.13 or later with Landlock enabled; not gVisor) and the "
    "weaker seccomp, under which answers can read every file that you can, and write none."
)


def check_backend(limits: Limits) -> None:
    """Raise UserError unless `limits.backend` really confines a process here."""
    try:
        cause = _why_not_confined(limits.backend) if sys.platform == "linux" else "it needs Linux"
    except SandboxFault as fault:
        cause = str(fault)
    if cause:
        raise UserError(f"The sandbox backend '{limits.backend}' does not work here: {cause}. {_CHOICES}")


def run_source(serve: Serve) -> None:
    """An entry whose jobs are Python source, which may call `send`."""
    serve(lambda source, send: exec(source, {"send": send}))


def _why_not_confined(backend: str) -> str | None:
    with contextlib.closing(Sandbox(RUN_SOURCE, Limits(backend=backend))) as sandbox:
        with tempfile.NamedTemporaryFile() as outside:
            allowed = [
                name
                for name, source in _forbidden(backend, outside.name).items()
                if not sandbox.run(source).detail.startswith("PermissionError")
            ]
        return f"nothing refused an attempt to {', '.join(allowed)}" if allowed else None


def _forbidden(backend: str, outside: str) -> dict[str, str]:
    attempts = {
        "write outside the scratch folder": f"open({outside!r}, 'w')",
        "open a socket": "import socket; socket.socket()",
        "signal another process": "import os; os.kill(os.getppid(), 0)",
        "start a process": "import os; os.fork() or os._exit(0)",
    }
    if backend == "landlock":
        attempts["read outside the scratch folder"] = f"open({outside!r})"
    return attempts
