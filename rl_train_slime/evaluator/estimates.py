"""pass@k without bias, and its interval."""

import math
from collections.abc import Sequence
from statistics import fmean

from rl_train_slime.evaluation.statistics import interval
from rl_train_slime.evaluator.directory import Score


def pass_at(k: int, score: Score) -> float:
    """The chance that k of its answers, drawn without replacement, hold a pass (Chen et al., 2021)."""
    draws = math.comb(score.graded, k)
    return (draws - math.comb(score.graded - score.passed, k)) / draws


def mean_pass_at(k: int, scores: Sequence[Score]) -> float:
    """Every problem weighs the same, however many answers it has."""
    return fmean(pass_at(k, score) for score in scores)


def pass_at_interval(k: int, scores: Sequence[Score]) -> tuple[float, float]:
    return share_interval([pass_at(k, score) for score in scores], scores, k)


def share_interval(rates: list[float], scores: Sequence[Score], k: int = 1) -> tuple[float, float]:
    """The same interval as a training run's. It is never narrower than that of so many independent draws of k."""
    draws = min(score.graded for score in scores) // k
    return interval(rates * draws, [score.cluster for score in scores] * draws)
