"""A policy's results on each problem, from the rows that `score` writes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_train_slime.curation.curriculum.ratings import Rating
from rl_train_slime.curation.inputs import Input, name_of
from rl_train_slime.data.fingerprints import fingerprint
from rl_train_slime.data.reading import Record, parse_table
from rl_train_slime.data.rows import LABEL_COLUMNS, Messages, label_of, prompt_of, text_of
from rl_train_slime.rewards import Status

_COLUMNS = ("prompt", "label", "id", "reward", "status")
_ID_COLUMNS = ("metadata.id", "task_id", "conversation_id", "id")
_SHARED = -1


@dataclass
class _Tally:
    samples: int = 0
    passes: int = 0
    rewards: float = 0.0


@dataclass(frozen=True)
class _Sample:
    keys: Sequence[int]
    reward: float | None
    passed: bool | None
    """None if the grader failed."""


class Results:
    def __init__(self, problems: Iterable[Input], files: Sequence[Path], *, needs_reward: bool) -> None:
        self._owners: dict[int, int] = {}
        for each in problems:
            keys = _keys_of(each)
            for key in keys:
                if self._owners.setdefault(key, keys[0]) != keys[0]:
                    self._owners[key] = _SHARED
        self._tallies: dict[int, _Tally] = {}
        self.used = self.unmatched = self.ungraded = 0
        self._needs_reward = needs_reward
        for file in files:
            for sample in parse_table(file, _COLUMNS, self._sample):
                self._count(sample)

    def rated(self, problems: Iterable[Input]) -> Iterator[tuple[Input, Rating | None]]:
        for each in problems:
            if tally := self._tallies.get(_keys_of(each)[0]):
                rate = tally.passes / tally.samples
                yield each, Rating(tally.rewards / tally.samples if self._needs_reward else rate, rate)
            else:
                yield each, None

    def _count(self, sample: _Sample) -> None:
        owner = next((owner for key in sample.keys if (owner := self._owners.get(key, _SHARED)) != _SHARED), None)
        if owner is None:
            self.unmatched += 1
        elif sample.passed is None or (self._needs_reward and sample.reward is None):
            self.ungraded += 1
        else:
            tally = self._tallies.setdefault(owner, _Tally())
            tally.samples += 1
            tally.passes += sample.passed
            tally.rewards += sample.reward or 0
            self.used += 1

    def _sample(self, record: Record) -> _Sample:
        if not record.has("reward", "status") or (self._needs_reward and not record.has("reward")):
            raise ValueError("it has no reward; grade the answers first, with rl-train score")
        reward = record.number("reward")
        if reward is not None and not math.isfinite(reward):
            raise ValueError(f"'reward' is {reward}")
        prompt = None if record.get("prompt") is None else prompt_of(record, "prompt")
        label = None if record.get(*LABEL_COLUMNS) is None else label_of(record, *LABEL_COLUMNS)
        if not (keys := _keys(prompt, label, record.word(*_ID_COLUMNS))):
            raise ValueError("it has no prompt, label or id by which to find its problem")
        return _Sample(keys, reward, _passed(record, reward))


def _passed(record: Record, reward: float | None) -> bool | None:
    """The tests of --against know better than the reward that they were set against."""
    if not (status := record.word("against_status", "status").lower()):
        return None if reward is None else reward >= 1
    if status not in list(Status):
        raise ValueError(f"'status' is {status!r:.40}, which is not one of {', '.join(Status)}")
    return None if status == Status.ERROR else status == Status.PASSED


def _keys_of(problem: Input) -> list[int]:
    return _keys(problem.row.prompt, problem.row.label, name_of(problem.row))


def _keys(prompt: str | Messages | None, label: str | None, identifier: str) -> list[int]:
    """The surest first. A sample's prompt may have been through a chat template, and its id may be its own."""
    text = prompt and " ".join(text_of(prompt, with_system=False).split())
    # Another problem may well have the same number for its label, but not the same tests.
    tests = label if label and ("assert" in label or '"outputs"' in label) else None
    parts = {"both": text and label and f"{text}\0{label}", "prompt": text, "tests": tests, "id": identifier}
    return [fingerprint(kind, part) for kind, part in parts.items() if part]
