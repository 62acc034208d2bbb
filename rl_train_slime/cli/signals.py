"""For commands that have files to clear away when they are stopped."""

import signal
import sys


def exit_on_signals() -> None:
    for each in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) == signal.SIG_DFL:  # nohup's choice stands.
            signal.signal(each, lambda number, _: sys.exit(128 + number))
