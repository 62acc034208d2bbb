"""What we note on slime's samples, so that its later hooks know how each was graded."""

import json
import math
from collections.abc import Sequence
from typing import Any

from rl_train_slime.rewards import Answer, Status, Verdict

# Notes are plain data, because slime may save samples to disk.
VERDICT_KEY = "rl_train_verdict"
SPAN_KEY = "rl_train_grading_span"


def answer_of(sample: Any) -> Answer:
    prompt = sample.prompt if isinstance(sample.prompt, str) else json.dumps(sample.prompt)
    label = sample.label if isinstance(sample.label, str) else json.dumps(sample.label)
    return Answer(prompt, sample.response, label)


def note(sample: Any, verdict: Verdict, started: float, ended: float) -> None:
    cause = verdict.detail if verdict.status in (Status.ERROR, Status.NO_ANSWER) else ""
    noted = [verdict.status.value, verdict.tests_passed, verdict.tests_total, cause, dict(verdict.parts)]
    # A new dict, since a user's generate function may give several samples the same one.
    sample.metadata = {**_notes(sample), VERDICT_KEY: noted, SPAN_KEY: [started, ended]}


def verdict_of(sample: Any) -> Verdict:
    # A user's own generate function may set the reward itself, and then no test is known to have passed.
    status, passed, total, cause, parts = _notes(sample).get(VERDICT_KEY, [Status.FAILED, 0, 0, "", {}])
    return Verdict(None if status == Status.ERROR else sample.reward, Status(status), passed, total, cause, parts)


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
