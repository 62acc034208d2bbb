"""Functions that slime imports and calls inside its own processes."""

import functools
import gc
import json
import logging
import os
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_train_slime.engines.faults import FaultTally
from rl_train_slime.engines.grading import grader_for
from rl_train_slime.engines.slime import exclusion
from rl_train_slime.engines.slime.samples import answer_of, grading_times, note, verdict_of
from rl_train_slime.evaluation.gaming import describe_last
from rl_train_slime.evaluation.statistics import evaluate, step_metrics, with_model_reward
from rl_train_slime.files import write_json
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Grader, GraderFault, Status, Verdict
from rl_train_slime.rewards.catalogue import MODEL_REWARD
from rl_train_slime.rewards.mix import parts_of
from rl_train_slime.runs import RUN_DIR_VARIABLE, RunDir
from rl_train_slime.sandbox import Limits

PASS_RATE_NAME = "held_out_pass_rate"
TRAINER_METRICS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/train_rollout_logprob_abs_diff": "logprob_gap",
}

# slime gives the evaluation before training and the one after the first step the same rollout id.
_steps_done = 0


def _run() -> RunDir:
    return RunDir(Path(os.environ[RUN_DIR_VARIABLE]))


@functools.cache
def _recipe() -> Recipe:
    return _run().read_recipe()


@functools.cache
def _grader(reward: str, thinking: bool = False) -> Grader:
    gc.freeze()  # A burst of samples sets off a full collection, which would walk every import on slime's event loop.
    if RUN_DIR_VARIABLE in os.environ:
        return grader_for(_recipe(), reward)
    return Grader(reward, Limits(), require_thinking=thinking)  # Someone's own launcher named our reward.


@functools.cache
def _tally() -> FaultTally:
    return FaultTally.of(_recipe()) if RUN_DIR_VARIABLE in os.environ else FaultTally()


def _count(verdicts: list[Verdict], args: Any, *, trained_on: bool) -> None:
    """Counted as they arrive, since a dynamic sampling filter would redraw a dead grader's groups for ever."""
    try:
        for verdict in verdicts:
            if verdict.status is Status.ERROR and trained_on and (obstacle := exclusion.obstacle(args)):
                raise GraderFault(f"The run stops because the grader failed on an answer: {verdict.detail}\n{obstacle}")
            _tally().add(verdict)
    except GraderFault as fault:
        if RUN_DIR_VARIABLE in os.environ:
            _run().note_stop(str(fault))
        raise


async def score(reward: str, args: Any, sample: Any, *, thinking: bool = False) -> float | list[float]:
    """The reward of one of slime's samples, or of a list of them."""
    samples = sample if isinstance(sample, list) else [sample]
    started = time.monotonic()
    verdicts = await _grader(reward, thinking).grade_async([answer_of(each) for each in samples])
    ended = time.monotonic()
    _count(verdicts, args, trained_on=True)
    for each, verdict in zip(samples, verdicts, strict=True):
        note(each, verdict, started, ended)
    rewards = [exclusion.PLACEHOLDER if verdict.reward is None else verdict.reward for verdict in verdicts]
    return rewards if isinstance(sample, list) else rewards[0]


async def recipe_rm(args: Any, sample: Any, **kwargs: Any) -> float | list[float]:
    return await score(_recipe().reward, args, sample)


def _pending_file(step: int) -> Path:
    return _run().path / f".rollout-{step}.json"


def record_rollout(rollout_id: int, args: Any, samples: list[Any], extra_metrics: Any, rollout_time: float) -> bool:
    """Leave the rollout's figures for the trainer, which writes the step's row once it has trained on them."""
    global _steps_done
    _steps_done = rollout_id + 1
    metrics = step_metrics([verdict_of(sample) for sample in samples], [sample.group_index for sample in samples])
    metrics |= grading_times(samples)
    if isinstance(extra_metrics, dict):
        # slime plots what is under rollout/ against the step.
        extra_metrics.update({f"rollout/grader/{name}": value for name, value in metrics.items() if value is not None})
    tokens = fmean(sample.response_length for sample in samples)
    row = {"step": _steps_done, **metrics, "response_tokens": tokens, "rollout_seconds": rollout_time}
    if args.custom_megatron_init_path == f"{__name__}.watch_trainer" and not args.debug_rollout_only:
        write_json(_pending_file(_steps_done), row)
    else:
        _run().add_metrics(row)
    return False  # slime still logs its own figures.


def record_evaluation(rollout_id: int, args: Any, data: dict[str, Any], extra_metrics: Any) -> bool:
    recipe = _recipe()
    samples = [sample for dataset in data.values() for sample in dataset["samples"]]
    verdicts = rewarded = [verdict_of(sample) for sample in samples]
    if recipe.eval_reward != recipe.reward:
        verdicts = []
        for verdict in _grader(recipe.eval_reward).stream(map(answer_of, samples)):
            _count([verdict], args, trained_on=False)
            verdicts.append(verdict)
    result = evaluate(_steps_done, verdicts, [str(sample.metadata.get("family", sample.prompt)) for sample in samples])
    if MODEL_REWARD in parts_of(recipe.reward):
        result = with_model_reward(result, verdicts, rewarded)
    _run().add_evaluation(result)
    logging.getLogger(__name__).info(describe_last(_run().evaluations()))
    if result.pass_rate is not None:
        # slime plots the mean reward of each entry, so this one puts the pass rate beside the training reward.
        passes = [result.pass_rate if each.reward is None else float(each.status is Status.PASSED) for each in verdicts]
        data[PASS_RATE_NAME] = {"rewards": passes}
    return exclusion.log_evaluation(rollout_id, args, data, extra_metrics)


def watch_trainer(args: Any) -> None:
    """slime has no hook after an optimizer step, so we listen to the function that it logs each one with."""
    from slime.backends.megatron_utils import model

    log = model.logging_utils.log
    seen: dict[str, list[float]] = defaultdict(list)

    def log_and_record(args: Any, metrics: dict[str, Any], step_key: str) -> None:
        log(args, metrics, step_key=step_key)
        if "train/grad_norm" not in metrics:
            return
        for theirs, ours in TRAINER_METRICS.items():
            if theirs in metrics:
                seen[ours].append(float(metrics[theirs]))
        step, partway = divmod(metrics["train/step"] + 1, args.num_steps_per_rollout)
        if not partway and _pending_file(step).exists():
            row = json.loads(_pending_file(step).read_text(encoding="utf-8"))
            _run().add_metrics(row | {name: fmean(values) for name, values in seen.items()})
            _pending_file(step).unlink()
            seen.clear()

    model.logging_utils.log = log_and_record
