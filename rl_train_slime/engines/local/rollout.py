"""Draw a step's prompts, and sample and grade their answers."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from rl_train_slime.data.rows import Row
from rl_train_slime.engines.faults import FaultTally
from rl_train_slime.engines.local.grading import gathered, grade_together
from rl_train_slime.engines.rollouts import has_signal
from rl_train_slime.engines.tokens import templated
from rl_train_slime.evaluation.saved_answers import Sampled
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Answer, Grader


@dataclass(frozen=True)
class Completion:
    row: Row
    token_ids: list[int]
    sampled: Sampled


Group = list[Completion]


@dataclass
class Rollout:
    """Every process has the whole of it."""

    kept: list[Completion] = field(default_factory=list)
    dropped: list[Completion] = field(default_factory=list)
    grading_seconds: float = 0.0


def batches(rows: list[Row], recipe: Recipe) -> Iterator[list[Row]]:
    """The run's prompts, from the seed alone. TRL's sampler would repeat the first pass's order after a resume."""
    generator, size = torch.Generator().manual_seed(recipe.run.seed), recipe.rollout.prompts
    while True:
        order = torch.randperm(len(rows), generator=generator).tolist() if recipe.data.shuffle else range(len(rows))
        for start in range(0, len(rows) - size + 1, size):
            yield [rows[index] for index in order[start : start + size]]


class Sampler:
    def __init__(self, recipe: Recipe, rows: list[Row], grader: Grader, tally: FaultTally, drawn: int) -> None:
        self.recipe, self.grader, self.tally = recipe, grader, tally
        self.batches_drawn = drawn
        self._batches = islice(batches(rows, recipe), drawn, None)

    def rollout(self, trainer: Any) -> Rollout:
        settings, result = self.recipe.rollout, Rollout()
        groups: list[Group] = []
        for _ in range(1 + settings.max_retries * settings.dynamic_sampling):
            groups += self._draw(trainer, result)
            if sum(map(_has_signal, groups)) >= settings.prompts:
                break
        # Past the retries, groups without a signal fill the step.
        chosen = sorted(range(len(groups)), key=lambda number: not _has_signal(groups[number]))[: settings.prompts]
        for number, group in enumerate(groups):
            (result.kept if number in chosen else result.dropped).extend(group)
        return result

    def _draw(self, trainer: Any, rollout: Rollout) -> list[Group]:
        size, tokenizer = self.recipe.rollout.samples, trainer.processing_class
        rows = [row for row in next(self._batches) for _ in range(size)]
        self.batches_drawn += 1
        # Gathering waits for every process, so that a slower one's generation is not timed as grading.
        token_ids = gathered(trainer.sample([row.prompt for row in trainer.share_of(rows)]))
        # Decoded here because TRL's own text can leave out the thinking, which rewards look at.
        answers = [
            Answer(templated(tokenizer, row), tokenizer.decode(ids), row.label)
            for row, ids in zip(rows, token_ids, strict=True)
        ]
        started = time.monotonic()
        verdicts = grade_together(self.grader, trainer.share_of(answers), self.tally)
        rollout.grading_seconds += time.monotonic() - started
        completions = []
        for number, (row, ids, answer, verdict) in enumerate(zip(rows, token_ids, answers, verdicts, strict=True)):
            group, truncated = (self.batches_drawn, number // size), ids[-1] not in trainer.eos_token_ids
            completions.append(Completion(row, ids, Sampled(group, answer, verdict, len(ids), truncated)))
        return [completions[start : start + size] for start in range(0, len(rows), size)]


def _has_signal(group: Group) -> bool:
    return has_signal(each.sampled.verdict for each in group)
