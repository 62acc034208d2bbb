"""How well a reward's ranking of answers agrees with their tests."""

import hashlib
import json
from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rl_train_slime.rewards import Answer

_Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Figures:
    """A share or a mean is None when there is nothing to take it over."""

    rows: int
    pairs: int
    """Of a passing and a failing answer to the same problem."""
    problems_with_pairs: int
    pairs_in_order: float | None
    problems_with_choice: int
    """Those with two answers or more. The three picks' pass rates are means over them."""
    top_pick: float | None
    random_pick: float | None
    best_pick: float | None
    mean_passing: float | None
    mean_failing: float | None
    auc: float | None


class Agreement:
    """Keeps 17 bytes for each answer, since one problem's answers may be anywhere in a file."""

    def __init__(self) -> None:
        self._problems, self._scores, self._passes = array("Q"), array("d"), array("B")

    def add(self, answer: Answer, score: float, passed: bool) -> None:
        digest = hashlib.sha256(json.dumps([answer.prompt, answer.label]).encode()).digest()
        self._problems.append(int.from_bytes(digest[:8]))
        self._scores.append(score)
        self._passes.append(passed)

    def figures(self) -> Figures:
        problems, scores = np.frombuffer(self._problems, np.uint64), np.frombuffer(self._scores, np.float64)
        passes = np.frombuffer(self._passes, np.bool_)
        auc = _Ranking(np.zeros(len(scores), np.uint64), scores, passes).pairs_in_order
        ranking = _Ranking(problems, scores, passes)
        pairs, answers = ranking.passing * ranking.failing, ranking.passing + ranking.failing
        has_choice = answers > 1
        return Figures(
            rows=len(scores),
            pairs=int(pairs.sum()),
            problems_with_pairs=int(np.count_nonzero(pairs)),
            pairs_in_order=ranking.pairs_in_order,
            problems_with_choice=int(has_choice.sum()),
            top_pick=_mean(ranking.top_pick[has_choice]),
            random_pick=_mean((ranking.passing / answers)[has_choice]),
            best_pick=_mean(ranking.passing[has_choice] > 0),
            mean_passing=_mean(scores[passes]),
            mean_failing=_mean(scores[~passes]),
            auc=auc,
        )


class _Ranking:
    """Sorts each group's answers into ties of equal score, so that pairs are counted without being listed.

    `passing`, `failing` and `top_pick` have a value for each group.
    """

    def __init__(self, groups: NDArray[np.uint64], scores: NDArray[np.float64], passes: NDArray[np.bool_]) -> None:
        order = np.lexsort((scores, groups))
        starts_group = _differs_from_previous(groups[order])
        ties = np.flatnonzero(starts_group | _differs_from_previous(scores[order]))
        tie_passing = np.add.reduceat(passes[order], ties, dtype=np.int64)
        tie_failing = _lengths(ties, len(order)) - tie_passing
        lowest = np.flatnonzero(starts_group[ties])
        highest = lowest + _lengths(lowest, len(ties)) - 1
        self.passing: _Counts = np.add.reduceat(tie_passing, lowest)
        self.failing: _Counts = np.add.reduceat(tie_failing, lowest)
        self.top_pick = tie_passing[highest] / (tie_passing[highest] + tie_failing[highest])

        failing_earlier = np.cumsum(tie_failing) - tie_failing
        across_groups = int(self.passing @ failing_earlier[lowest])
        in_order = int(tie_passing @ failing_earlier) - across_groups + int(tie_passing @ tie_failing) / 2
        pairs = int(self.passing @ self.failing)
        self.pairs_in_order = in_order / pairs if pairs else None


def _differs_from_previous(values: NDArray[np.uint64] | NDArray[np.float64]) -> NDArray[np.bool_]:
    differs = np.ones(len(values), np.bool_)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _lengths(starts: _Counts, end: int) -> _Counts:
    return np.diff(starts, append=end)


def _mean(values: NDArray[np.float64] | NDArray[np.bool_]) -> float | None:
    return float(values.mean()) if len(values) else None
