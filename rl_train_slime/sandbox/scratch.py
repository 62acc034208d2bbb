"""Makes, measures and clears the folder that confined code may write in, whatever that code left there."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

_MAX_BYTES = 128 << 20
_MAX_ENTRIES = 4096
_PREFIX = "rl-train-sandbox-"
_SECONDS_TO_CLAIM = 300


def make() -> Path:
    return Path(tempfile.mkdtemp(prefix=_PREFIX))


def claim(folder: Path) -> None:
    """Hold `folder` for as long as this process lives, and remove those beside it whose holders were killed."""
    with contextlib.suppress(OSError):  # Some network file systems have no locks. Nothing is removed there.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        for other in folder.parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                _remove_if_abandoned(other)


def _remove_if_abandoned(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _SECONDS_TO_CLAIM:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(folder)
    finally:
        os.close(descriptor)


def is_overfull(folder: Path) -> bool:
    size, entries, unread = 0, 0, [str(folder)]
    while unread:
        try:
            with os.scandir(unread.pop()) as listing:
                for entry in listing:
                    size, entries = size + entry.stat().st_size, entries + 1
                    if size > _MAX_BYTES or entries > _MAX_ENTRIES:
                        return True
                    if entry.is_dir():
                        unread.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue  # The code is still running, and has just replaced or removed it.
        except OSError:
            return True  # What cannot be measured could be of any size.
    return False


def empty(folder: Path) -> None:
    """The folder itself stays, because the Landlock rule is tied to it."""
    with os.scandir(folder) as listing:
        for entry in listing:
            if entry.is_dir(follow_symlinks=False):
                remove(Path(entry))
            else:
                Path(entry).unlink()


def remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except FileNotFoundError:
        pass
    except (OSError, RecursionError):  # Folders without permissions, or nested too deeply for Python.
        subprocess.run(["chmod", "-R", "u+rwx", folder], check=False, capture_output=True)
        subprocess.run(["rm", "-rf", folder], check=True, capture_output=True)
