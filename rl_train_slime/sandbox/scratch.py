"""Measures and clears the folder that confined code may write in, whatever that code left there."""

import os
import shutil
import subprocess
from pathlib import Path

_MAX_BYTES = 128 << 20
_MAX_ENTRIES = 4096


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
    for entry in folder.iterdir():
        if entry.is_dir():
            remove(entry)
        else:
            entry.unlink()


def remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except FileNotFoundError:
        pass
    except (OSError, RecursionError):  # Folders without permissions, or nested too deeply for Python.
        subprocess.run(["chmod", "-R", "u+rwx", folder], check=False, capture_output=True)
        subprocess.run(["rm", "-rf", folder], check=True, capture_output=True)
