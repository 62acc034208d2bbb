"""Passes answers and verdicts between an event loop and the workers a few at a time, so that no turn is long."""

import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from rl_train_slime.rewards.contract import Answer, Verdict

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

Submit = Callable[[Answer, Callable[[], bool], Callable[[Verdict], None]], None]
"""Takes an answer, a way to ask whether it is still wanted, and a way to deliver its verdict."""

_ANSWERS_A_TURN = 128


class Inbox:
    """For one loop. Thousands of tasks may start in one turn, and a worker that woke then would compete with them."""

    def __init__(self, submit: Submit) -> None:
        self._submit = submit
        self._answers: deque[Answer] = deque()
        self._futures: deque[Future[Verdict]] = deque()
        self._verdicts: deque[tuple[Future[Verdict], Verdict]] = deque()
        self._is_resolving = False

    def put(self, answer: Answer, loop: "AbstractEventLoop") -> "Future[Verdict]":
        if not self._answers:
            loop.call_later(0, self._pass_on, loop)
        self._answers.append(answer)
        self._futures.append(future := loop.create_future())
        return future

    def _pass_on(self, loop: "AbstractEventLoop") -> None:
        for _ in range(min(len(self._answers), _ANSWERS_A_TURN)):
            answer, future = self._answers.popleft(), self._futures.popleft()
            try:
                self._submit(answer, future.cancelled, partial(self._deliver, future))
            except Exception as error:
                if not future.cancelled():
                    future.set_exception(error)
        if self._answers:
            loop.call_later(0, self._pass_on, loop)

    def _deliver(self, future: "Future[Verdict]", verdict: Verdict) -> None:
        """From a worker's thread."""
        self._verdicts.append((future, verdict))
        if not self._is_resolving:
            self._is_resolving = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                future.get_loop().call_soon_threadsafe(self._resolve, future.get_loop())

    def _resolve(self, loop: "AbstractEventLoop") -> None:
        for _ in range(min(len(self._verdicts), _ANSWERS_A_TURN)):
            future, verdict = self._verdicts.popleft()
            if not future.cancelled():
                future.set_result(verdict)
        self._is_resolving = False  # Before the last look, so that a verdict which arrives now is not missed.
        if self._verdicts:
            self._is_resolving = True
            loop.call_later(0, self._resolve, loop)
