"""What we add inside slime's Megatron processes."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_train_slime.engines.slime.context import this_run

PUBLIC_NAME = f"{__name__}.watch_trainer"
OPTIMIZER_METRICS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/train_rollout_logprob_abs_diff": "logprob_gap",
}
FROZEN_MODELS = ("ref", "teacher")


def pending_file(step: int) -> Path:
    """The rollout's figures wait here until the trainer has trained on it."""
    return this_run().path / f".rollout-{step}.json"


def watch_trainer(args: Any) -> None:
    _record_each_step()
    _return_to_the_policy()


def _record_each_step() -> None:
    """slime has no hook after a step, so we listen to the function that it logs with."""
    from slime.backends.megatron_utils import model

    log = model.logging_utils.log
    optimizer_logs: list[dict[str, Any]] = []

    def log_and_record(args: Any, metrics: dict[str, Any], step_key: str) -> None:
        log(args, metrics, step_key=step_key)
        if "train/grad_norm" in metrics:
            optimizer_logs.append(metrics)
        elif "perf/train_time" in metrics and optimizer_logs:
            times = {"seconds": metrics.get("perf/step_time"), "train_seconds": metrics["perf/train_time"]}
            _record(optimizer_logs[-1]["train/step"] // args.num_steps_per_rollout + 1, _means(optimizer_logs) | times)
            optimizer_logs.clear()

    model.logging_utils.log = log_and_record


def _means(logs: list[dict[str, Any]]) -> dict[str, float]:
    seen = defaultdict(list)
    for metrics in logs:
        for theirs in OPTIMIZER_METRICS.keys() & metrics.keys():
            seen[OPTIMIZER_METRICS[theirs]].append(float(metrics[theirs]))
    return {name: fmean(values) for name, values in sorted(seen.items())}


def _record(step: int, figures: dict[str, Any]) -> None:
    if pending_file(step).exists():
        this_run().add_metrics(json.loads(pending_file(step).read_text(encoding="utf-8")) | figures)
        pending_file(step).unlink()


def _return_to_the_policy() -> None:
    """slime loads the reference over the policy, and unless it offloads, sends SGLang whichever it loaded last."""
    from slime.utils.tensor_backper import _TensorBackuperNormal as Copies

    backup = Copies.backup

    def backup_and_return(copies: Any, tag: str) -> None:
        backup(copies, tag)
        if tag in FROZEN_MODELS:
            copies.restore("actor")

    Copies.backup = backup_and_return
