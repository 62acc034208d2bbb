"""Lets a process exit cleanly after streaming parquet through `datasets`.

Arrow's threads read ahead through a Python file. If one of them calls into Python while the interpreter shuts down,
the process aborts or hangs. Arrow has no call that waits for them, so they are watched until they are idle.
"""

import atexit
import gc
import sys
import threading
import time
import weakref
from collections.abc import Generator
from typing import Any

_IDLE_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60
_streams: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


def wind_down_at_exit(stream: Generator[Any, None, None]) -> None:
    _streams.add(stream)
    atexit.unregister(_wind_down)
    atexit.register(_wind_down)


def _wind_down() -> None:
    for stream in list(_streams):
        stream.close()
    if not (pyarrow := sys.modules.get("pyarrow")):
        return
    gc.collect()
    started = last_active = time.monotonic()
    allocated = None
    while (now := time.monotonic()) < min(last_active + _IDLE_SECONDS, started + _LONGEST_WAIT_SECONDS):
        before, allocated = allocated, pyarrow.total_allocated_bytes()
        if allocated != before or _native_thread_is_in_python():
            last_active = now
        time.sleep(0.01)


def _native_thread_is_in_python() -> bool:
    # A native thread is listed, as a dummy, once it has logged something.
    own = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
    return not own.issuperset(sys._current_frames())
