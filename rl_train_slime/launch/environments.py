"""Cached virtual environments, for trainers whose packages must not disturb the user's own."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rl_train_slime.errors import UserError

DISTRIBUTION = "rl-train-slime"
OUR_MODULES = ("rl_train_slime", "code_reward_kodcode", "code_reward_oci", "reward_server_coderm", "reward_server_exec")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / DISTRIBUTION


def our_requirements(*extras: str) -> list[str]:
    """This package's own requirements, with those of the extras."""
    lines = (line.partition(";") for line in importlib.metadata.requires(DISTRIBUTION) or ())
    wanted = ("", *(f"extra == '{extra}'" for extra in extras))
    return [name.strip() for name, _, marker in lines if marker.replace('"', "'").strip() in wanted]


def has_packages_of(*extras: str) -> bool:
    """Our trainers lean on details of their libraries, so where a release is pinned only that one will do."""
    for requirement in our_requirements(*extras):
        try:
            installed = importlib.metadata.version(re.split(r"[^\w.-]", requirement)[0])
        except importlib.metadata.PackageNotFoundError:
            return False
        if requirement.partition("==")[2] not in ("", installed.partition("+")[0]):
            return False
    return True


def environment_python(name: str, installs: Sequence[Sequence[str]]) -> str:
    """The interpreter of an environment made by running `pip install` with each list of arguments."""
    folder = cache_folder() / f"{name}-{_digest(sys.base_prefix, sys.version, installs)}"
    python, ready = folder / "bin" / "python", folder / "ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (ready.exists() and python.exists()):
            print(f"Setting up the {name} environment in {folder}. This takes a few minutes, once.", flush=True)
            _set_up([sys.executable, "-m", "venv", "--clear", str(folder)])
            for arguments in installs:
                _set_up([str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments])
            ready.touch()
    return str(python)


def package_path() -> Path:
    """A folder for PYTHONPATH that shows our modules, and none of the packages installed beside them."""
    specs = filter(None, map(importlib.util.find_spec, OUR_MODULES))
    origins = [Path(str(spec.origin)) for spec in specs]
    targets = [origin.parent if origin.name == "__init__.py" else origin for origin in origins]
    folder = cache_folder() / f"links-{_digest(targets)}"
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        try:
            (folder / target.name).symlink_to(target)
        except FileExistsError:
            continue
    return folder


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _set_up(command: list[str]) -> None:
    # pip would count packages on PYTHONPATH as installed, and leave them out.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if result.returncode:
        ending = "\n".join(result.stdout.strip().splitlines()[-8:])
        raise UserError(f"The environment could not be set up. It needs Python's venv module and PyPI:\n{ending}")
