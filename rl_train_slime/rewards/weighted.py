"""Grades the parts of a mix side by side, and adds them up."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from rl_train_slime.errors import UserError, noted_in
from rl_train_slime.rewards.contract import Answer, Scorer, Status, Verdict
from rl_train_slime.rewards.thinking import UNFINISHED


class Weighted:
    """`leader` is the part whose status, counts and detail stand for the whole."""

    def __init__(self, scorers: Mapping[str, Scorer], weights: Mapping[str, float], leader: str) -> None:
        self._scorers, self._weights, self._leader = scorers, weights, leader

    def submit(self, answer: Answer, abandoned: Callable[[], bool], deliver: Callable[[Verdict], None]) -> None:
        total = _Sum(self._weights, self._leader, deliver)
        for part, scorer in self._scorers.items():
            scorer.submit(answer, lambda: total.is_settled or abandoned(), partial(total.add, part))

    def check_ready(self) -> None:
        problems: list[str] = []
        for scorer in self._scorers.values():
            with noted_in(problems):
                scorer.check_ready()
        if problems:
            raise UserError("\n".join(dict.fromkeys(problems)))

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for scorer in self._scorers.values():
                closing.callback(scorer.close)


class _Sum:
    """One answer's. A part's error settles it at once, so that no more work goes into the others."""

    def __init__(self, weights: Mapping[str, float], leader: str, deliver: Callable[[Verdict], None]) -> None:
        self._weights, self._leader, self._deliver = weights, leader, deliver
        self._lock = threading.Lock()
        self._verdicts: dict[str, Verdict] = {}
        self.is_settled = False

    def add(self, part: str, verdict: Verdict) -> None:
        with self._lock:
            self._verdicts[part] = verdict
            if self.is_settled or (verdict.reward is not None and len(self._verdicts) < len(self._weights)):
                return
            self.is_settled = True
        if verdict.reward is None:
            self._deliver(Verdict(None, Status.ERROR, detail=f"{part}: {verdict.detail}"))
        else:
            self._deliver(self._whole())

    def _whole(self) -> Verdict:
        parts = {part: reward for part in self._weights if (reward := self._verdicts[part].reward) is not None}
        total = sum(weight * parts[part] for part, weight in self._weights.items())
        if not math.isfinite(total):
            return Verdict(None, Status.ERROR, detail=f"the weighted sum of {parts} is too large for a float")
        whole = replace(self._verdicts[self._leader], reward=total, parts=parts)
        # This detail tells the statistics that the reward model's part is not the model's own score.
        is_unfinished = any(verdict.detail == UNFINISHED for verdict in self._verdicts.values())
        return replace(whole, detail=UNFINISHED) if is_unfinished and whole.status == Status.NO_ANSWER else whole
