"""What we add inside slime's Megatron processes."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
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
    listen(step_recorder(args))
    _return_to_the_policy()


def listen(listener: Callable[[dict[str, Any]], None]) -> None:
    """slime has no hook after a step, so we listen to the function that it logs with."""
    from slime.backends.megatron_utils import model

    log = model.logging_utils.log

    def log_and_tell(args: Any, metrics: dict[str, Any], step_key: str) -> None:
        log(args, metrics, step_key=step_key)
        listener(metrics)

    model.logging_utils.log = log_and_tell


def step_recorder(args: Any) -> Callable[[dict[str, Any]], None]:
    optimizer_logs: list[dict[str, Any]] = []

    def record(metrics: dict[str, Any]) -> None:
        if "train/grad_norm" in metrics:
            optimizer_logs.append(metrics)
        elif "perf/train_time" in metrics and optimizer_logs:
            times = {"seconds": metrics.get("perf/step_time"), "train_seconds": metrics["perf/train_time"]}
            _record(step_of(args, optimizer_logs[-1]), means(optimizer_logs, OPTIMIZER_METRICS) | times)
            optimizer_logs.clear()

    return record


def step_of(args: Any, optimizer_log: dict[str, Any]) -> int:
    return int(optimizer_log["train/step"] // args.num_steps_per_rollout + 1)


def means(logs: list[dict[str, Any]], our_names: Mapping[str, str]) -> dict[str, float]:
    seen = defaultdict(list)
    for metrics in logs:
        for theirs in our_names.keys() & metrics.keys():
            seen[our_names[theirs]].append(float(metrics[theirs]))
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
