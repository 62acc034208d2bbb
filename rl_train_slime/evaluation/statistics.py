"""Summaries of graded answers, the same for every engine."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from rl_train_slime.rewards import Status, Verdict

Z_95 = 1.959964


@dataclass(frozen=True)
class Evaluation:
    step: int
    answers: int
    pass_rate: float
    low: float
    high: float
    answered: float
    """The share of responses that held a finished code block."""
    pass_rate_when_answered: float | None


def evaluate(step: int, verdicts: Sequence[Verdict], clusters: Sequence[Hashable]) -> Evaluation:
    """`clusters` names each answer's problem, or its family of problems."""
    passed = [verdict.status is Status.PASSED for verdict in verdicts]
    answered = sum(verdict.status is not Status.NO_ANSWER for verdict in verdicts)
    low, high = interval(passed, clusters)
    when_answered = sum(passed) / answered if answered else None
    return Evaluation(step, len(passed), fmean(passed), low, high, answered / len(passed), when_answered)


def gain_from_finishing(before: Evaluation, after: Evaluation) -> float:
    """The part of the change in pass rate that more finished code blocks explain, at their mean pass rate."""
    rates = [result.pass_rate_when_answered for result in (before, after) if result.pass_rate_when_answered is not None]
    return (after.answered - before.answered) * fmean(rates) if rates else 0.0


def interval(passed: Sequence[bool], clusters: Sequence[Hashable]) -> tuple[float, float]:
    """Wilson's 95% interval, widened by as much as answers in one cluster pass or fail together."""
    rate, size = fmean(passed), _effective_size(passed, clusters)
    spread = Z_95**2 / size
    centre = (rate + spread / 2) / (1 + spread)
    half = Z_95 * math.sqrt(rate * (1 - rate) / size + spread / (4 * size)) / (1 + spread)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def _effective_size(passed: Sequence[bool], clusters: Sequence[Hashable]) -> float:
    rate = fmean(passed)
    residuals: dict[Hashable, float] = defaultdict(float)
    for outcome, cluster in zip(passed, clusters, strict=True):
        residuals[cluster] += outcome - rate
    count = len(residuals)
    if count == 1 or rate in (0, 1):
        return count
    variance = count / (count - 1) * sum(residual**2 for residual in residuals.values()) / len(passed) ** 2
    return min(len(passed), rate * (1 - rate) / variance) if variance else len(passed)


def step_metrics(verdicts: Sequence[Verdict], groups: Sequence[Hashable]) -> dict[str, float]:
    """`groups` names each answer's prompt. A group whose rewards are all equal teaches GRPO nothing."""
    rewards: dict[Hashable, list[float]] = defaultdict(list)
    for verdict, group in zip(verdicts, groups, strict=True):
        if verdict.reward is not None:
            rewards[group].append(verdict.reward)
    return {
        "reward": fmean(reward for group in rewards.values() for reward in group),
        "no_signal": fmean(len(set(group)) == 1 for group in rewards.values()),
        **{f"status/{status}": fmean(verdict.status is status for verdict in verdicts) for status in Status},
    }
