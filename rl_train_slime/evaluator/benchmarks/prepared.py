"""A file of training rows as a benchmark."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rl_train_slime.data.reading import Record
from rl_train_slime.data.rows import (
    COLUMNS,
    LABEL_COLUMNS,
    Row,
    as_messages,
    given_prompt,
    label_of,
    metadata_of,
    row_of,
)
from rl_train_slime.evaluator.benchmarks.contract import Benchmark, Task
from rl_train_slime.rewards.harness.case_lists import looks_like_cases
from rl_train_slime.rewards.harness.label_forms import unwrapped

_ID_NAMES = ("id", "task_id", "question_id", "problem_id", "conversation_id")


def _answered_row(record: Record) -> Row:
    return Row(as_messages(given_prompt(record, "prompt")), label_of(record, *LABEL_COLUMNS), metadata_of(record))


def _convert(read: Callable[[Record], Row], record: Record) -> tuple[Task, str]:
    row = read(record)
    metadata = Record(row.metadata, record.file, record.position)
    return Task(metadata.word(*_ID_NAMES), row.prompt, family=metadata.word("family")), row.label


def rewards_for(label: str) -> set[str]:
    """Those that can grade it."""
    label = unwrapped(label)
    if looks_like_cases(label):
        return {"kodcode"}
    signs = {"kodcode": "def test", "oci": "assert"}
    is_script = label.lstrip().startswith(("[", "assert")) or "\nassert" in label
    return {"oci"} if is_script and "assert" in label else {name for name, sign in signs.items() if sign in label}


PREPARED = Benchmark("prepared", COLUMNS, partial(_convert, row_of), reward=None, has_training_files=True)
PREPARED_ANSWERED = replace(PREPARED, convert=partial(_convert, _answered_row))
"""For given samples. No model is asked, so a prompt may hold a chat template."""
PREPARED_VERBATIM = replace(PREPARED, convert=partial(_convert, partial(row_of, verbatim=True)))
"""As earlier releases read it, for their results."""
