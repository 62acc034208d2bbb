"""Functions that slime imports and calls inside its own processes."""

import functools
import json
import logging
import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_train_slime.engines.grading import grader_for, rewards_of
from rl_train_slime.evaluation.statistics import evaluate, step_metrics
from rl_train_slime.files import write_json
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Answer, Grader, Status, Verdict
from rl_train_slime.runs import RUN_DIR_VARIABLE, RunDir
from rl_train_slime.sandbox import Limits

VERDICT_KEY = "rl_train_verdict"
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
    if RUN_DIR_VARIABLE in os.environ:
        return grader_for(_recipe(), reward)
    return Grader(reward, Limits(), require_thinking=thinking)  # Someone's own launcher named our reward.


def _answer(sample: Any) -> Answer:
    prompt = sample.prompt if isinstance(sample.prompt, str) else json.dumps(sample.prompt)
    label = sample.label if isinstance(sample.label, str) else json.dumps(sample.label)
    return Answer(prompt, sample.response, label)


async def score(reward: str, sample: Any, *, thinking: bool = False) -> float | list[float]:
    """The reward of one of slime's samples, or of a list of them."""
    samples = sample if isinstance(sample, list) else [sample]
    verdicts = await _grader(reward, thinking).grade_async([_answer(each) for each in samples])
    rewards = rewards_of(verdicts)
    for each, verdict in zip(samples, verdicts, strict=True):
        if isinstance(getattr(each, "metadata", None), dict):
            each.metadata[VERDICT_KEY] = [verdict.status.value, verdict.tests_passed, verdict.tests_total]
    return rewards if isinstance(sample, list) else rewards[0]


async def recipe_rm(args: Any, sample: Any, **kwargs: Any) -> float | list[float]:
    return await score(_recipe().reward, sample)


def _verdict(sample: Any) -> Verdict:
    # A user's own generate function may set the reward itself, and then no test is known to have passed.
    status, passed, total = sample.metadata.get(VERDICT_KEY, [Status.FAILED, 0, 0])
    return Verdict(sample.reward, Status(status), passed, total, "")


def _pending_file(step: int) -> Path:
    return _run().path / f".rollout-{step}.json"


def record_rollout(rollout_id: int, args: Any, samples: list[Any], extra_metrics: Any, rollout_time: float) -> bool:
    """Leave the rollout's figures for the trainer, which writes the step's row once it has trained on them."""
    global _steps_done
    _steps_done = rollout_id + 1
    metrics = step_metrics([_verdict(sample) for sample in samples], [sample.group_index for sample in samples])
    if isinstance(extra_metrics, dict):
        extra_metrics.update({f"grader/{name}": value for name, value in metrics.items()})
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
    if recipe.eval_reward == recipe.reward:
        verdicts = [_verdict(sample) for sample in samples]
    else:
        verdicts = _grader(recipe.eval_reward).grade([_answer(sample) for sample in samples])
        rewards_of(verdicts)
    result = evaluate(_steps_done, verdicts, [str(sample.metadata.get("family", sample.prompt)) for sample in samples])
    _run().add_evaluation(result)
    logging.getLogger(__name__).info("held-out pass rate at step %d: %.1f%%", result.step, 100 * result.pass_rate)
    return False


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
