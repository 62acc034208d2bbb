"""Tells when a policy has learnt to please the reward model rather than to write better code."""

from collections.abc import Sequence

from rl_train_slime.evaluation.statistics import Evaluation


def gaming_warning(evaluations: Sequence[Evaluation]) -> str | None:
    """About the last evaluation. The intervals must not even overlap, since a run makes dozens of these comparisons."""
    if not evaluations or (last := evaluations[-1]).model_reward is None or last.high is None:
        return None
    better = [
        each
        for each in evaluations
        if each.model_reward is not None and each.model_reward < last.model_reward and (each.low or 0) > last.high
    ]
    if not better:
        return None
    best = max(better, key=lambda each: each.pass_rate or 0)
    return (
        f"Warning: the policy may be gaming the reward model. From step {best.step} to {last.step} the model's "
        f"reward rose from {best.model_reward:.3f} to {last.model_reward:.3f}, while the true pass rate fell from "
        f"{best.pass_rate:.1%} to {last.pass_rate:.1%}. Prefer an earlier checkpoint, or mix tests into the reward."
    )


def describe_last(evaluations: Sequence[Evaluation]) -> str:
    return "\n".join(filter(None, [evaluations[-1].describe(), gaming_warning(evaluations)]))
