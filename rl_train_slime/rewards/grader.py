"""Grades batches of answers on a bounded set of workers, and retries what the grader itself got wrong."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Self
from weakref import WeakKeyDictionary

from rl_train_slime.errors import UserError
from rl_train_slime.rewards.catalogue import make_reward
from rl_train_slime.rewards.contract import Answer, GraderFault, Status, Verdict
from rl_train_slime.rewards.cores import available_cores
from rl_train_slime.rewards.extraction import END_OF_THINKING
from rl_train_slime.rewards.inbox import Inbox
from rl_train_slime.rewards.workers import Workers
from rl_train_slime.sandbox import Limits

_PAUSES_BEFORE_ATTEMPTS = (0, 0.1, 0.5, 2)
_REMOTE_WORKERS = 16  # They only wait for a server, so the number of cores does not matter.
_READ_AHEAD_A_WORKER = 256  # Enough to keep the others busy while one answer runs into its limit.
_READ_AHEAD_CHARACTERS = 256 << 20  # Contest problems have labels of megabytes.


class Grader:
    """Scores answers with one reward. Verdicts come back in the order of the answers.

    Any thread and any event loop may share one grader. Its workers start with the first answers.
    """

    def __init__(
        self,
        reward: str,
        limits: Limits = Limits(),  # noqa: B008 - frozen, so safe to share
        *,
        require_thinking: bool = False,
        workers: int | None = None,
        outage_seconds: float | None = None,
    ) -> None:
        if workers is None:
            workers = _REMOTE_WORKERS if reward == "coderm" else available_cores()
        if workers < 1:
            raise UserError("A grader needs at least one worker.")
        self._reward = make_reward(reward, limits)
        self._require_thinking = require_thinking or reward == "oci"
        self._workers = Workers(workers)
        self._read_ahead = _READ_AHEAD_A_WORKER * workers
        self._inboxes: WeakKeyDictionary[object, Inbox] = WeakKeyDictionary()
        self._closed = threading.Event()

    def grade(self, answers: Iterable[Answer]) -> list[Verdict]:
        return list(self._in_order(answers, math.inf, math.inf))

    def stream(self, answers: Iterable[Answer]) -> Iterator[Verdict]:
        """Like `grade`, but holds only a bounded number of answers at a time."""
        return self._in_order(answers, self._read_ahead, _READ_AHEAD_CHARACTERS)

    async def grade_async(self, answers: Iterable[Answer]) -> list[Verdict]:
        import asyncio  # Slow to import, and already loaded by whoever awaits this.

        loop = asyncio.get_running_loop()
        inbox = self._inboxes.get(loop) or self._inboxes.setdefault(loop, Inbox(self._submit))
        pending, verdicts = [inbox.put(answer, loop) for answer in answers], []
        try:
            for future in pending:
                verdicts.append(await future)
        except BaseException:
            for future in pending:
                future.cancel()
            raise
        return verdicts

    def close(self) -> None:
        """End every process that the grader started. Answers that are still waiting get the status `error`."""
        self._closed.set()
        self._reward.close()
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _in_order(self, answers: Iterable[Answer], most_answers: float, most_characters: float) -> Iterator[Verdict]:
        pending: deque[tuple[Future[Verdict], int]] = deque()
        abandoned, held = threading.Event(), 0
        try:
            for answer in answers:
                size = sum(len(part) for part in vars(answer).values() if isinstance(part, str))
                pending.append((future := Future[Verdict](), size))
                held += size
                self._submit(answer, abandoned.is_set, future.set_result)
                while len(pending) >= most_answers or held > most_characters:
                    future, size = pending.popleft()
                    held -= size
                    yield future.result()
            while pending:
                yield pending.popleft()[0].result()
        finally:
            abandoned.set()

    def _submit(self, answer: Answer, abandoned: Callable[[], bool], deliver: Callable[[Verdict], None]) -> None:
        # A label that is a list cannot be a key, and answers to one prompt are a group just as well.
        group = answer.label if isinstance(answer.label, str) else str(answer.prompt)
        self._workers.submit(group, partial(self._grade_and_deliver, answer, abandoned, deliver))

    def _grade_and_deliver(
        self, answer: Answer, abandoned: Callable[[], bool], deliver: Callable[[Verdict], None]
    ) -> None:
        if not abandoned():
            deliver(self._grade_with_retries(answer))

    def _grade_with_retries(self, answer: Answer) -> Verdict:
        cause = "the grader is closed"
        for pause in _PAUSES_BEFORE_ATTEMPTS:
            if self._closed.wait(pause):
                break
            try:
                return self._grade_once(answer)
            except GraderFault as fault:
                cause = str(fault)
            except Exception as error:  # A flaw of ours is no verdict either, and must not leave the caller waiting.
                cause = f"the grader raised {type(error).__name__}: {error}"
        return Verdict(None, Status.ERROR, detail=cause)

    def _grade_once(self, answer: Answer) -> Verdict:
        if self._require_thinking and END_OF_THINKING not in answer.response:
            return Verdict(self._reward.lowest(answer), Status.NO_ANSWER, detail=f"no {END_OF_THINKING}")
        return self._reward.score(answer)
