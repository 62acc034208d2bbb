"""Keeps answers that the grader failed on out of slime's loss, baselines and averages."""

import inspect
import logging
import pkgutil
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rl_train_slime.engines.faults import describe_faults
from rl_train_slime.engines.slime.samples import verdict_of
from rl_train_slime.rewards import GraderFault, Status

# slime aborts on a reward of None and spreads NaN, so a faulted sample carries this until it is left out.
PLACEHOLDER = 0.0
PUBLIC_NAME = "code_reward_kodcode.post_process_rewards"
SCALED_ESTIMATORS = ("grpo", "gspo", "cispo")
CENTRED_ESTIMATORS = (*SCALED_ESTIMATORS, "reinforce_plus_plus_baseline")
SLIMES_EPSILON = 1e-6


def obstacle(args: Any) -> str | None:
    """Why slime, with these arguments, would not leave a faulted sample out, and the remedy."""
    path = getattr(args, "custom_reward_post_process_path", None)
    if path is None:
        return f"To leave such answers out and go on, add --custom-reward-post-process-path {PUBLIC_NAME}"
    if inspect.unwrap(pkgutil.resolve_name(path)) is not post_process_rewards:
        return (
            f"{path} would take it for a graded answer. To go on, use --custom-reward-post-process-path "
            f"{PUBLIC_NAME}, or call that from your function and mark yours with functools.wraps."
        )
    if getattr(args, "custom_convert_samples_to_train_data_path", None):
        return "--custom-convert-samples-to-train-data-path replaces the step that leaves such answers out."
    if args.advantage_estimator == "reinforce_plus_plus":
        return "slime's reinforce_plus_plus cannot leave an answer out. Its other advantage estimators can."
    return None


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """slime's raw and normalised rewards, as if the samples that the grader failed on had not been drawn."""
    usable = _usable(samples)
    if not any(usable) and args.normalize_advantages:
        cause = verdict_of(samples[0]).detail
        raise GraderFault(f"The grader failed on a whole step, which --normalize-advantages cannot skip: {cause}")
    for sample, kept in zip(samples, usable, strict=True):
        if not kept:
            sample.remove_sample = True
    raw = _with_neutral_values([sample.get_reward_value(args) for sample in samples], usable)
    if args.advantage_estimator not in CENTRED_ESTIMATORS or not args.rewards_normalization:
        return raw, raw
    # Like slime, treat a rollout of any other size as one group.
    whole = len(samples) == args.n_samples_per_prompt * args.rollout_batch_size
    size = args.n_samples_per_prompt if whole else len(samples)
    scaled = args.advantage_estimator in SCALED_ESTIMATORS and args.grpo_std_normalization
    groups = (slice(start, start + size) for start in range(0, len(samples), size))
    return raw, [value for group in groups for value in _advantages(raw[group], usable[group], scaled)]


def log_evaluation(rollout_id: int, args: Any, data: dict[str, Any], extra_metrics: Any) -> bool:
    """Keep faulted samples from lowering the mean reward that slime goes on to log."""
    for dataset in data.values():
        if dataset.get("samples") and "rewards" in dataset:
            dataset["rewards"] = _with_neutral_values(dataset["rewards"], _usable(dataset["samples"]))
    return False


def _usable(samples: Sequence[Any]) -> list[bool]:
    verdicts = [verdict_of(sample) for sample in samples]
    if faults := describe_faults(verdicts):
        logging.getLogger(__name__).warning(faults)
    return [verdict.status is not Status.ERROR for verdict in verdicts]


def _with_neutral_values(rewards: Sequence[float], usable: Sequence[bool]) -> list[float]:
    """slime needs a number for every sample. The mean of the others leaves the mean that it logs unchanged."""
    graded = [reward for reward, kept in zip(rewards, usable, strict=True) if kept]
    neutral = fmean(graded) if graded else PLACEHOLDER
    return [reward if kept else neutral for reward, kept in zip(rewards, usable, strict=True)]


def _advantages(rewards: Sequence[float], usable: Sequence[bool], scaled: bool) -> list[float]:
    import torch  # slime's own arithmetic, so that a run without faults gets the very same numbers.

    advantages, kept = torch.zeros(len(rewards)), torch.tensor(usable)
    # One answer has nothing to be compared with, and its standard deviation is NaN.
    if sum(usable) > 1:
        graded = torch.tensor(rewards, dtype=torch.float)[kept]
        centred = graded - graded.mean()
        advantages[kept] = centred / (centred.std() + SLIMES_EPSILON) if scaled else centred
    return list(advantages.tolist())
