"""A policy's results on each problem, from the rows that `score` writes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_train_slime.curation.curriculum.options import Options
from rl_train_slime.curation.curriculum.ratings import Rating
from rl_train_slime.curation.inputs import Input, name_of
from rl_train_slime.data.fingerprints import fingerprint, of_puzzle
from rl_train_slime.data.reading import Record, parse_table
from rl_train_slime.data.rows import LABEL_COLUMNS, Messages, label_of, plain_prompt, text_of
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
    def __init__(self, problems: Iterable[Input], options: Options, out: Path) -> None:
        self._owners: dict[int, int] = {}
        for each in problems:
            keys = _keys_of(each)
            for key in keys:
                if self._owners.setdefault(key, keys[0]) != keys[0]:
                    self._owners[key] = _SHARED
        self._tallies: dict[int, _Tally] = {}
        self.used = self.unmatched = self.ungraded = self.untested = 0
        self._needs_reward, self._pass_reward = options.mean_reward, options.pass_reward
        for file in options.samples:
            for sample in parse_table(file, _COLUMNS, self._sample, outputs=[out]):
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
        prompt = None if record.get("prompt") is None else plain_prompt(record, "prompt")
        label = None if record.get(*LABEL_COLUMNS) is None else label_of(record, *LABEL_COLUMNS)
        if not (keys := _keys(prompt, label, record.word(*_ID_COLUMNS))):
            raise ValueError("it has no prompt, label or id by which to find its problem")
        # The tests of --against know better than the reward that they were set against.
        status = record.word("against_status", "status").lower()
        if status and status not in list(Status):
            raise ValueError(f"'status' is {status!r:.40}, which is not one of {', '.join(Status)}")
        if status == Status.ERROR or (reward is None and not status):
            return _Sample(keys, reward, None)
        ran_tests = record.get("against_status") or record.number("tests_total")
        if ran_tests or reward is None or status not in ("", Status.PASSED):
            return _Sample(keys, reward, status == Status.PASSED)
        self.untested += 1  # Its status would call any score above 0 a pass, even one for its format alone.
        return _Sample(keys, reward, reward >= self._pass_reward)


def _keys_of(problem: Input) -> list[int]:
    prompt, label, name = problem.row.prompt, problem.row.label, name_of(problem.row)
    return [*_keys(prompt, label, name), *_keys(None, None, name)]


def _keys(prompt: str | Messages | None, label: str | None, identifier: str) -> list[int]:
    """The surest first. A sample's prompt may have been through a chat template, and its id may be another set's."""
    text = prompt and " ".join(text_of(prompt, with_system=False).split())
    parts = {
        "prompt and label": text and label and f"{text}\0{label}",
        "prompt": text,
        # Another problem may well have the same number for its label, but not the same tests.
        "tests": label if label and ("assert" in label or '"outputs"' in label) else None,
        "puzzle": label and of_puzzle(label),
        "id and label": identifier and label and f"{identifier}\0{label}",
        "id": None if text or label else identifier,
    }
    return [fingerprint(kind, part) for kind, part in parts.items() if part]
