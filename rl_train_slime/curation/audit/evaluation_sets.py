"""Reads what `--eval` names: a file in any layout that has statements, or a benchmark on the hub."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rl_train_slime.curation.audit.overlap import HeldOutRow
from rl_train_slime.data.manifest import read_manifest
from rl_train_slime.data.prepare.origins import from_hub
from rl_train_slime.data.reading import Record, parse_records, parse_table
from rl_train_slime.data.rows import LABEL_COLUMNS, Row, label_of, metadata_of, plain_prompt
from rl_train_slime.data.sides import only
from rl_train_slime.data.sources import SOURCES
from rl_train_slime.errors import UserError

BENCHMARKS = ("humaneval", "mbpp", "apps", "gsm8k", "math500", "olympiadbench")
_STATEMENT_COLUMNS = ("prompt", "question", "text", "input", "problem", "question_content", "content")
_ID_COLUMNS = ("metadata.id", "task_id", "question_id", "conversation_id", "problem_id", "id")


def held_out_rows(given: str, outputs: Sequence[Path] = ()) -> Iterator[HeldOutRow]:
    path = Path(given)
    if given in BENCHMARKS and not path.exists() and (hub := SOURCES[given].hub):
        held_out = hub if SOURCES[given].is_benchmark and hub.splits else replace(hub, splits=("test",))
        try:
            yield from parse_records(given, from_hub(held_out, None).records, _held_out_row)
        except UserError as error:
            raise UserError(str(error).replace("--from", "--eval")) from None
    else:
        yield from parse_table(path, _STATEMENT_COLUMNS, _held_out_row, choose=only("eval"), outputs=outputs)


def prepared_beside(file: Path) -> list[str]:
    """The held-out file that `prepare` wrote with this training file, if it did."""
    files = read_manifest(file.parent).get("files", {})
    held_out = file.parent / Path(str(files.get("eval", {}).get("name"))).name
    return [str(held_out)] if files.get("train", {}).get("name") == file.name and held_out.is_file() else []


def _held_out_row(record: Record) -> HeldOutRow:
    label = "" if record.get(*LABEL_COLUMNS) is None else label_of(record, *LABEL_COLUMNS)
    row = Row(plain_prompt(record, *_STATEMENT_COLUMNS), label, metadata_of(record))
    identifier = record.word(*_ID_COLUMNS)
    return HeldOutRow(f"{identifier} in {record.file}" if identifier else record.place, row)
