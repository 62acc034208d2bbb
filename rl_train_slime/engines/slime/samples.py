"""What we note on slime's samples, so that its later hooks know how each was graded."""

import json
import math
from collections.abc import Hashable, Sequence
from typing import Any

from rl_train_slime.evaluation.saved_answers import Sampled
from rl_train_slime.rewards import Answer, Status, Verdict

# Notes are plain data, because slime may save samples to disk.
VERDICT_KEY = "rl_train_verdict"
SPAN_KEY = "rl_train_grading_span"
EARNED_KEY = "rl_train_reward_before_penalty"


def answer_of(sample: Any) -> Answer:
    prompt = sample.prompt if isinstance(sample.prompt, str) else json.dumps(sample.prompt)
    label = sample.label if isinstance(sample.label, str) else json.dumps(sample.label)
    return Answer(prompt, sample.response, label)


def note(sample: Any, verdict: Verdict, started: float, ended: float) -> None:
    noted = [verdict.status.value, verdict.tests_passed, verdict.tests_total, verdict.detail, dict(verdict.parts)]
    # A new dict, since a user's generate function may give several samples the same one.
    sample.metadata = {**_notes(sample), VERDICT_KEY: noted, SPAN_KEY: [started, ended]}


def verdict_of(sample: Any) -> Verdict:
    # A user's own generate function may set the reward itself, and then no test is known to have passed.
    status, passed, total, detail, parts = _notes(sample).get(VERDICT_KEY, [Status.FAILED, 0, 0, "", {}])
    reward = None if status == Status.ERROR else _notes(sample).get(EARNED_KEY, sample.reward)
    return Verdict(reward, Status(status), passed, total, detail, parts)


def penalise(sample: Any, penalty: float) -> None:
    if penalty:
        sample.metadata = {**_notes(sample), EARNED_KEY: sample.reward}
        sample.reward -= penalty


def is_truncated(sample: Any) -> bool:
    return bool(sample.status.name == "TRUNCATED")


def as_sampled(sample: Any, group: Hashable, verdict: Verdict) -> Sampled:
    return Sampled(group, answer_of(sample), verdict, sample.response_length, is_truncated(sample))


def grading_times(samples: Sequence[Any]) -> dict[str, float]:
    """Answers are graded while others are generated, so time in which several wait for a verdict counts once."""
    spans = sorted(_notes(sample)[SPAN_KEY] for sample in samples if SPAN_KEY in _notes(sample))
    busy, reached = 0.0, -math.inf
    for started, ended in spans:
        busy += max(0.0, ended - max(started, reached))
        reached = max(reached, ended)
    return {"grading_seconds": busy, "grading_tail_seconds": reached - spans[-1][0] if spans else 0.0}


def _notes(sample: Any) -> dict[str, Any]:
    return getattr(sample, "metadata", None) or {}
