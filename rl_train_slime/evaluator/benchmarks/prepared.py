"""A file of training rows as a benchmark."""

from rl_train_slime.data.reading import Record
from rl_train_slime.data.rows import COLUMNS, row_of
from rl_train_slime.evaluator.benchmarks.contract import Benchmark, Task
from rl_train_slime.rewards.harness.case_lists import looks_like_cases
from rl_train_slime.rewards.harness.label_forms import unwrapped

_ID_NAMES = ("id", "task_id", "question_id", "problem_id", "conversation_id")


def _convert(record: Record) -> tuple[Task, str]:
    row = row_of(record)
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


PREPARED = Benchmark("prepared", COLUMNS, _convert, reward=None, has_training_files=True)
