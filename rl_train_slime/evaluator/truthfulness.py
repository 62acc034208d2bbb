"""The shares of answers that are right, that abstain and that are made up, for the `truthrl` reward."""

import math
from collections.abc import Callable, Sequence
from statistics import StatisticsError, correlation, fmean
from typing import NamedTuple

from rl_train_slime.evaluator.directory import Score
from rl_train_slime.evaluator.estimates import share_interval


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _accuracy(score: Score) -> float:
    return score.passed / score.graded


def _hallucination(score: Score) -> float:
    """A missing box counts, or a model could improve by breaking the format."""
    return (score.graded - score.passed - score.abstained) / score.graded


_SHARES: dict[str, Callable[[Score], float]] = {
    "accuracy": _accuracy,
    "abstention": lambda score: score.abstained / score.graded,
    "hallucination": _hallucination,
}


def truthfulness_of(score: Score) -> float:
    """It is also the problem's mean reward."""
    return _accuracy(score) - _hallucination(score)


def metrics(scores: Sequence[Score]) -> dict[str, Estimate]:
    """Every problem weighs the same."""
    rates = {name: list(map(share, scores)) for name, share in _SHARES.items()}
    found = {name: Estimate(fmean(each), *share_interval(each, scores)) for name, each in rates.items()}
    try:
        together = correlation(rates["accuracy"], rates["hallucination"])
    except StatisticsError:  # One of them never varies.
        together = 0.0
    return found | {"truthfulness": _difference(found["accuracy"], found["hallucination"], together)}


def _difference(first: Estimate, second: Estimate, together: float) -> Estimate:
    """From the intervals of two correlated shares, by the method of variance estimates recovery."""

    def margin(one: float, other: float) -> float:
        return math.sqrt(max(0.0, one**2 + other**2 - 2 * together * one * other))

    value = first.value - second.value
    low = value - margin(first.value - first.low, second.high - second.value)
    high = value + margin(first.high - first.value, second.value - second.low)
    return Estimate(value, max(-1.0, low), min(1.0, high))
