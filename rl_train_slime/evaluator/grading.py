"""Grades the samples that have no verdict yet."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from rl_train_slime.data.interface import fenced
from rl_train_slime.data.rows import text_of
from rl_train_slime.engines.grading import grader_for
from rl_train_slime.evaluator.benchmarks.contract import Task
from rl_train_slime.evaluator.directory import Graded
from rl_train_slime.evaluator.journal import Journal
from rl_train_slime.evaluator.problems import Problems, digest_of
from rl_train_slime.evaluator.samples import Key, Sample
from rl_train_slime.progress import progress, say
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Answer, Status, Verdict
from rl_train_slime.rewards.extraction import END_OF_THINKING, code_blocks, final_text
from rl_train_slime.rewards.harness.tally import INVALID_LABEL, NO_TESTS
from rl_train_slime.scoring.outage import Outage

_NOT_GRADED = Verdict(None, Status.ERROR, detail="not graded, after many errors in a row")
_READ_FENCES = ("kodcode", "oci", "stdio")
_TAGS_BEFORE_ANSWER = {"coder1": "think", "acecode": "reasoning"}


def grade(
    samples: Sequence[Sample], problems: Problems, recipe: Recipe, journal: Journal[Graded]
) -> Mapping[Key, Graded]:
    """A verdict for every sample. An earlier one stands, unless it was an error or is for another text."""
    earlier = {(each.key, each.answer_digest): each for each in journal.recover() if each.status != Status.ERROR}
    verdicts = {each.key: found for each in samples if (found := earlier.get((each.key, _digest(each))))}
    pending = [sample for sample in samples if sample.key not in verdicts]
    if pending:
        say(f"Grading {len(pending):,} answers" + (f"; {len(verdicts):,} have their verdicts." if verdicts else "."))
    with progress(len(pending), "answers graded") as advance:
        for sample, verdict in _verdicts(pending, problems, recipe):
            verdicts[sample.key] = graded = _graded(sample, verdict)
            journal.add(graded)
            advance()
    verdicts = {each.key: verdicts.get(each.key) or _graded(each, _NOT_GRADED) for each in samples}
    journal.replace(verdicts.values())
    return verdicts


def _verdicts(samples: Sequence[Sample], problems: Problems, recipe: Recipe) -> Iterator[tuple[Sample, Verdict]]:
    label_of, outage = functools.lru_cache(1)(problems.label), Outage()

    def answer_of(sample: Sample) -> Answer:
        task = problems.tasks[sample.task_id]
        return Answer(text_of(task.prompt), _response(sample, task, recipe), label_of(task.id))

    def multiple_of(sample: Sample) -> int:
        return problems.tasks[sample.task_id].cpu_multiple

    for multiple, group in itertools.groupby(sorted(samples, key=multiple_of), multiple_of):
        sandbox = recipe.sandbox.model_copy(update={"cpu_seconds": recipe.sandbox.cpu_seconds * multiple})
        scaled, alike = recipe.model_copy(update={"sandbox": sandbox}), list(group)
        with grader_for(scaled, recipe.reward, default_outage_seconds=None) as grader:
            for sample, verdict in zip(alike, grader.stream(map(answer_of, alike)), strict=True):
                yield sample, verdict
                outage.note(Answer(sample.task_id, "", ""), verdict)
                if outage.is_plain:
                    return


def _response(sample: Sample, task: Task, recipe: Recipe) -> str:
    """In the form that rewards read. Only `model.thinking` makes a reply need its `</think>`."""
    if recipe.reward not in _READ_FENCES and sample.response is not None:
        return sample.response
    if recipe.reward not in _READ_FENCES and ":" not in recipe.reward:
        return _as_reply(sample.solution or "", recipe.reward)
    if sample.response is None:
        text, context = fenced(sample.solution or ""), task.prelude
    elif recipe.model.thinking and END_OF_THINKING not in sample.response:
        return sample.response
    else:
        text, context = final_text(sample.response), task.prelude or task.start
    # As an earlier block, it supplies only what the answer's own program lacks.
    return f"{END_OF_THINKING}\n{fenced(context)}\n{text}" if context and code_blocks(text) else END_OF_THINKING + text


def _as_reply(solution: str, reward: str) -> str:
    """A bare program is given the tags that its reward asks for. Any other text is a reply already."""
    if not (tag := _TAGS_BEFORE_ANSWER.get(reward)) or "<answer>" in solution:
        return solution
    return f"<{tag}></{tag}>\n<answer>\n{fenced(solution)}\n</answer>"


def _graded(sample: Sample, verdict: Verdict) -> Graded:
    # Training counts unusable tests against the answer, but here they say nothing about the model.
    status = Status.ERROR if verdict.detail.startswith((INVALID_LABEL, NO_TESTS)) else verdict.status
    return Graded(**sample.key._asdict(), status=status, detail=verdict.detail, answer_digest=_digest(sample))


def _digest(sample: Sample) -> str:
    return digest_of([sample.solution, sample.response])
