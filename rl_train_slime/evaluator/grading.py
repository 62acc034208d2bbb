"""Grades the samples that have no verdict yet."""

import functools
import itertools
import os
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
from rl_train_slime.recipes.secrets import masked
from rl_train_slime.rewards import Answer, Status, Verdict
from rl_train_slime.rewards.extraction import code_blocks, final_text, has_finished_thinking, whole_reply
from rl_train_slime.rewards.prefill import CLOSED_THOUGHT
from rl_train_slime.scoring.outage import Outage

_NOT_GRADED = Verdict(None, Status.ERROR, detail="not graded, after many errors in a row")
_READ_FENCES = ("kodcode", "oci", "stdio")
_TAGS_BEFORE_ANSWER = {"coder1": "think", "acecode": "reasoning"}


def grade(
    samples: Sequence[Sample], problems: Problems, recipe: Recipe, journal: Journal[Graded]
) -> Mapping[Key, Graded]:
    """A verdict for every sample. An earlier one stands, unless it was an error or is for another text."""
    earlier = {(each.key, each.answer_digest): each for each in journal.recover() if _stands(each)}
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


def _stands(verdict: Graded) -> bool:
    """Earlier releases blamed the answer for a module that the label needs."""
    return verdict.status != Status.ERROR and ModuleNotFoundError.__name__ not in verdict.detail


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
    if sample.response is None:
        if recipe.reward not in _READ_FENCES and ":" not in recipe.reward:
            return _as_reply(sample.solution or "", recipe.reward)
        text, context = fenced(sample.solution or ""), task.prelude
    else:
        reply = CLOSED_THOUGHT + sample.response if recipe.model.thinking and sample.thought_closed else sample.response
        if recipe.reward not in _READ_FENCES:
            return reply
        reply = whole_reply(Answer(text_of(task.prompt), reply, ""))
        if recipe.model.thinking and not has_finished_thinking(reply):
            return reply
        text, context = final_text(reply), task.prelude or task.start
    # As an earlier block, it supplies only what the answer's own program lacks.
    return CLOSED_THOUGHT + (f"{fenced(context)}\n{text}" if context and code_blocks(text) else text)


def _as_reply(solution: str, reward: str) -> str:
    """A bare program is given the tags that its reward asks for. Any other text is a reply already."""
    if not (tag := _TAGS_BEFORE_ANSWER.get(reward)) or "<answer>" in solution:
        return solution
    return f"<{tag}></{tag}>\n<answer>\n{fenced(solution)}\n</answer>"


def _graded(sample: Sample, verdict: Verdict) -> Graded:
    detail = masked(verdict.detail, os.environ)  # A user's own reward may quote a key in its error.
    return Graded(**sample.key._asdict(), status=verdict.status, detail=detail, answer_digest=_digest(sample))


def _digest(sample: Sample) -> str:
    """Without `thought_closed` unless it is set, so that stored verdicts still match."""
    return digest_of([sample.solution, sample.response, *filter(None, [sample.thought_closed])])
