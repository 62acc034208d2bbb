"""Runs a reward that blocks on a bounded set of threads, and retries what the grader itself got wrong."""

import threading
from collections.abc import Callable
from functools import partial

from rl_train_slime.rewards.contract import CLOSED, Answer, LastingFault, Reward, Verdict
from rl_train_slime.rewards.thinking import verdict_if_unfinished
from rl_train_slime.rewards.workers import Workers

_PAUSES_BEFORE_ATTEMPTS = (0, 0.1, 0.5, 2)


class Threaded:
    def __init__(self, reward: Reward, workers: int, require_thinking: bool) -> None:
        self._reward, self._require_thinking = reward, require_thinking
        self._workers = Workers(workers)
        self._closed = threading.Event()

    def submit(self, answer: Answer, abandoned: Callable[[], bool], deliver: Callable[[Verdict], None]) -> None:
        # A label that is a list cannot be a key, and answers to one prompt are a group just as well.
        group = answer.label if isinstance(answer.label, str) else str(answer.prompt)
        self._workers.submit(group, partial(self._grade_and_deliver, answer, abandoned, deliver))

    def check_ready(self) -> None:
        self._reward.check_ready()

    def close(self) -> None:
        self._closed.set()
        self._reward.close()
        self._workers.close()

    def _grade_and_deliver(
        self, answer: Answer, abandoned: Callable[[], bool], deliver: Callable[[Verdict], None]
    ) -> None:
        if not abandoned():
            deliver(self._grade_with_retries(answer))

    def _grade_with_retries(self, answer: Answer) -> Verdict:
        fault = CLOSED
        for pause in _PAUSES_BEFORE_ATTEMPTS:
            if self._closed.wait(pause):
                break
            try:
                return self._grade_once(answer)
            except LastingFault as error:
                return Verdict.of_fault(error)
            except Exception as error:
                fault = Verdict.of_fault(error)
        return fault

    def _grade_once(self, answer: Answer) -> Verdict:
        if self._require_thinking and (verdict := verdict_if_unfinished(answer, self._reward.lowest)):
            return verdict
        return self._reward.score(answer)
