"""Benchmarks that are the held-out side of a data source, with the prompts that training on it has."""

from dataclasses import replace
from functools import partial

from rl_train_slime.data.prepare.finishing import finished_row
from rl_train_slime.data.reading import Record
from rl_train_slime.data.rows import as_messages
from rl_train_slime.data.sources.gsm8k import GSM8K
from rl_train_slime.data.sources.math500 import MATH500
from rl_train_slime.data.sources.source import Source
from rl_train_slime.data.sources.truthrl import TRUTHRL
from rl_train_slime.evaluator.benchmarks.contract import Benchmark, Task


def _benchmark(source: Source, group: str = "") -> Benchmark:
    """`group` is the key of the metadata that results are also given by."""
    columns = [name for names in vars(source.columns).values() for name in names]
    hub = source.hub and replace(source.hub, splits=("test",))
    convert = partial(_convert, source, group)
    return Benchmark(source.name, columns, convert, source.reward, hub, has_training_files=True)


def _convert(source: Source, group: str, record: Record) -> tuple[Task, str]:
    problem = source.convert(record, source.columns)
    task = Task(
        problem.id or record.word(*source.columns.id, "metadata.id"),
        as_messages(finished_row(problem, is_code=False)["prompt"]),
        group=group and (problem.metadata.get(group) or record.word(f"metadata.{group}")),
    )
    return task, problem.label


SHORT_ANSWERS = (_benchmark(GSM8K), _benchmark(MATH500, "subject"), _benchmark(TRUTHRL, "domain"))
