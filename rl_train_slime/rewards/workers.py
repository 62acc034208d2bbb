"""Threads that share out tasks so that one thread tends to get a whole group."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable

Task = Callable[[], None]
"""It must not raise."""

_LONGEST_STAY = 64  # So that a group which keeps growing does not starve the others.


class Workers:
    """A thread stays with its group, then takes the oldest one that nobody has begun, and only then helps another."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._arrivals: queue.SimpleQueue[tuple[Hashable, Task] | None] = queue.SimpleQueue()
        self._dispatcher = threading.Thread(target=self._dispatch, name="grader-dispatcher", daemon=True)
        self._starting = threading.Lock()
        self._change = threading.Condition()
        self._groups: dict[Hashable, deque[Task]] = {}
        self._unclaimed: dict[Hashable, None] = {}
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._closed = False

    def submit(self, group: Hashable, task: Task) -> None:
        """It waits for no worker and starts none, because an event loop calls it."""
        with self._starting:
            if self._closed:
                raise RuntimeError("The grader is closed.")
            if self._dispatcher.ident is None:
                self._dispatcher.start()
            self._arrivals.put((group, task))

    def close(self) -> None:
        """Returns once every task that was submitted has run."""
        with self._starting:
            self._closed = True
            self._arrivals.put(None)
        if self._dispatcher.ident is not None:
            self._dispatcher.join()

    def _dispatch(self) -> None:
        while arrival := self._arrivals.get():
            group, task = arrival
            with self._change:
                if group not in self._groups:
                    self._groups[group], self._unclaimed[group] = deque(), None
                self._groups[group].append(task)
                if self._idle:
                    self._idle -= 1
                    self._change.notify()
                elif len(self._threads) < self._count:
                    self._add_thread()
                while not self._threads and self._groups:  # The host allows no more threads, so this one works.
                    self._take(next(iter(self._groups)))()
        with self._change:
            self._count = 0
            self._change.notify_all()
        for thread in self._threads:
            thread.join()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="grader", daemon=True)
        with contextlib.suppress(RuntimeError):
            thread.start()
            self._threads.append(thread)

    def _take(self, group: Hashable) -> Task:
        self._unclaimed.pop(group, None)
        task = self._groups[group].popleft()
        if not self._groups[group]:
            del self._groups[group]
        return task

    def _work(self) -> None:
        group: Hashable = None
        stay = 0
        while True:
            with self._change:
                while not self._groups:
                    if not self._count:
                        return
                    self._idle += 1
                    self._change.wait()
                if group in self._groups and stay >= _LONGEST_STAY:
                    self._unclaimed[group] = None
                if group not in self._groups or stay >= _LONGEST_STAY:
                    group, stay = next(iter(self._unclaimed or self._groups)), 0
                task = self._take(group)
            stay += 1
            task()
