"""The graders that a trainer's process shares: one for each choice of settings, started by its first answer."""

import atexit
import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import replace

from rl_train_slime.engines.faults import FaultTally
from rl_train_slime.errors import printable
from rl_train_slime.rewards import Answer, Grader, Status, Verdict, check_ready
from rl_train_slime.rewards.extraction import END_OF_THINKING
from rl_train_slime.trainers.settings import Settings

ANSWERS_BEFORE_WARNING = 64
_log = logging.getLogger(__package__)


class _Watched:
    """A grader, with the checks that our own engines would make on its verdicts."""

    def __init__(self, settings: Settings) -> None:
        check_ready(settings.reward, settings.limits)
        self.grader = Grader(
            settings.reward,
            settings.limits,
            require_thinking=settings.require_thinking,
            workers=settings.workers,
            outage_seconds=settings.outage_seconds,
        )
        self._lock = threading.Lock()
        self._faults = FaultTally(settings.max_fault_rate)
        self._seen = self._untagged = 0

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        verdicts = []
        for answer, verdict in zip(answers, self.grader.stream(answers), strict=True):
            with self._lock:
                self._watch_for_faults(verdict)
                self._watch_for_lost_tag(answer, verdict)
            verdicts.append(verdict)
        return verdicts

    def _watch_for_faults(self, verdict: Verdict) -> None:
        if verdict.status == Status.ERROR:
            verdict = replace(verdict, detail=printable(verdict.detail))
            _log.warning("The grader failed, so an answer has no reward: %s", verdict.detail)
        self._faults.add(verdict)

    def _watch_for_lost_tag(self, answer: Answer, verdict: Verdict) -> None:
        self._seen += 1
        self._untagged += verdict.status == Status.NO_ANSWER and END_OF_THINKING not in answer.response
        if self._seen == self._untagged == ANSWERS_BEFORE_WARNING:
            _log.warning(
                "None of the first %d responses had an answer or a </think>. The last one's detail: %s. If the model "
                "does write that tag, the trainer drops it when it decodes: in TRL, pass tokenizer= to trl_reward.",
                self._seen,
                printable(verdict.detail),
            )


_lock = threading.Lock()
_graders: dict[Settings, _Watched] = {}
_inherited: list[_Watched] = []


def grade(settings: Settings, answers: Sequence[Answer]) -> list[Verdict]:
    """Raises UserError if the reward cannot work here, and GraderFault when it fails too often."""
    with _lock:
        if settings not in _graders:
            _graders[settings] = _Watched(settings)
        watched = _graders[settings]
    return watched.grade(answers)


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and must neither use nor end its parent's servers."""
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_graders.values())  # Kept alive, so that no finalizer runs.
    _graders.clear()


def _close() -> None:
    for watched in list(_graders.values()):
        watched.grader.close()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(_close)
