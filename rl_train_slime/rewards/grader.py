"""Grades batches of answers on a bounded set of workers, and retries what the grader itself got wrong."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from rl_train_slime.rewards.catalogue import make_reward
from rl_train_slime.rewards.contract import Answer, GraderFault, Status, Verdict
from rl_train_slime.rewards.cores import available_cores
from rl_train_slime.rewards.extraction import END_OF_THINKING
from rl_train_slime.sandbox import Limits

_PAUSES_BEFORE_ATTEMPTS = (0, 0.1, 0.5, 2)
_REMOTE_WORKERS = 16  # They only wait for a server, so the number of cores does not matter.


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
    ) -> None:
        self._reward = make_reward(reward, limits)
        self._require_thinking = require_thinking or reward == "oci"
        if workers is None:
            workers = _REMOTE_WORKERS if reward == "coderm" else available_cores()
        self._workers = ThreadPoolExecutor(workers, thread_name_prefix="grader")
        self._closed = threading.Event()

    def grade(self, answers: Iterable[Answer]) -> list[Verdict]:
        return list(self._workers.map(self._grade_with_retries, answers))

    async def grade_async(self, answers: Iterable[Answer]) -> list[Verdict]:
        import asyncio  # Slow to import, and already loaded by whoever awaits this.

        run = asyncio.get_running_loop().run_in_executor
        return await asyncio.gather(*(run(self._workers, self._grade_with_retries, answer) for answer in answers))

    def close(self) -> None:
        """Drop the answers that are waiting, and end every process that the grader started."""
        self._closed.set()
        self._workers.shutdown(wait=False, cancel_futures=True)
        self._reward.close()
        self._workers.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _grade_with_retries(self, answer: Answer) -> Verdict:
        cause = "the grader is closed"
        for pause in _PAUSES_BEFORE_ATTEMPTS:
            if self._closed.wait(pause):
                break
            try:
                return self._grade_once(answer)
            except GraderFault as fault:
                cause = str(fault)
        return Verdict(None, Status.ERROR, detail=cause)

    def _grade_once(self, answer: Answer) -> Verdict:
        if self._require_thinking and END_OF_THINKING not in answer.response:
            return Verdict(self._reward.lowest(answer), Status.NO_ANSWER, detail=f"no {END_OF_THINKING}")
        return self._reward.score(answer)
