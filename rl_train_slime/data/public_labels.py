"""Give rows the public part of their tests: those that `data prepare` writes, or a user's with `data public`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_train_slime.data.earlier_outputs import files_to_skip
from rl_train_slime.data.inputs import InputRow, InputTable
from rl_train_slime.data.outputs import has_only_json_rows, resolve_outputs
from rl_train_slime.data.reading.records import BadRow, Record, json_line
from rl_train_slime.data.reading.streams import explain_read_errors, list_data_files
from rl_train_slime.data.rows import EXTRA_INFO, Messages, text_of
from rl_train_slime.errors import UserError, printable
from rl_train_slime.files import explain_write_errors, is_same_file, write_text
from rl_train_slime.progress import progress
from rl_train_slime.rewards.code.public_tests import public_label
from rl_train_slime.rewards.inputs import PUBLIC_LABEL, public_label_in

_OWN_COLUMNS = (f"metadata.{PUBLIC_LABEL}", PUBLIC_LABEL, f"{EXTRA_INFO}.{PUBLIC_LABEL}")


def own_public_label(record: Record) -> str:
    """Return the public label that a record comes with, or ""."""
    return public_label_in({PUBLIC_LABEL: record.get(*_OWN_COLUMNS)})


def without_public_label(each: InputRow, **columns: Any) -> str:
    """Return `each.to_line(**columns)`, with no public label in any of the places that may hold one."""
    columns |= {PUBLIC_LABEL: None} if each.record.has(PUBLIC_LABEL) else {}
    for name in ("metadata", EXTRA_INFO):
        if isinstance(values := each.record.mapping(name), dict) and PUBLIC_LABEL in values:
            columns[name] = {key: value for key, value in values.items() if key != PUBLIC_LABEL}
    return each.to_line(**columns)


class PublicLabels:
    """Makes the public labels of rows, and counts them."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.rows = self.made = self.kept = 0

    def for_row(self, prompt: str | Messages, label: str, own: str) -> dict[str, str]:
        """Return the metadata to add to a row. That is nothing if it has no public label and cannot be split."""
        public = own or public_label(label, text_of(prompt), self._seed)
        self.rows += 1
        self.kept += bool(own)
        self.made += bool(public and not own)
        return {PUBLIC_LABEL: public} if public else {}

    def add_to(self, line: str) -> str:
        """Return a line of JSONL that `prepare` has built, with its public label."""
        row = json.loads(line)
        added = self.for_row(row["prompt"], row["label"], public_label_in(row["metadata"]))
        return json_line(row | {"metadata": row["metadata"] | added}) if added else line

    def describe(self) -> str:
        have = self.made + self.kept
        own = f", {self.kept:,} of them their own" if self.kept else ""
        others = " The tests of the others cannot be split." if have < self.rows else ""
        return f"{have:,} of {self.rows:,} rows have public tests for repair episodes{own}.{others}"


def add_public_labels(
    files: Sequence[Path], out: Path | None, seed: int, *, skip_bad_rows: bool = False
) -> Iterator[str]:
    """Write each file's rows again with public labels, in place or to `out`, and yield a summary of each."""
    if out and len(files) > 1:
        raise UserError("--out takes the rows of one file. Give one, or leave --out out to change each in place.")
    if skip_bad_rows and is_same_file(files[0], out or files[0]):
        raise UserError("--skip-bad-rows would delete those rows from the file. Give --out another file.")
    files = files if out else [file for path in files for file in _jsonl_files_at(path)]
    targets = [_resolve_target(file, out or file) for file in files]
    for file, target in zip(files, targets, strict=True):
        labels, skipped = PublicLabels(seed), list[BadRow]()
        table = InputTable(file, skip_bad_rows=skip_bad_rows, outputs=[target] if file.is_dir() else [])
        with explain_write_errors(out or file):
            write_text(target, _lines(file, table, labels, skipped))
        note = f" {len(skipped):,} bad rows were left out, first {skipped[0].place}." if skipped else ""
        yield printable(f"{out or file}: {labels.describe()}{note}")


def _jsonl_files_at(path: Path) -> list[Path]:
    """Return a file, or those of both splits in a folder, having checked that each can be changed in place."""
    with explain_read_errors(str(path)):
        path.stat()
        files = list_data_files(path, exclude=files_to_skip(path)) if path.is_dir() else [path]
    if others := [file for file in files if not _is_jsonl(file)]:
        raise UserError(
            f"{others[0]} is not a JSONL file, so it cannot be changed in place. Name it with --out NEW.jsonl."
        )
    return files


def _is_jsonl(file: Path) -> bool:
    return file.suffix.lower() in (".jsonl", ".ndjson") and has_only_json_rows(file)


def _resolve_target(file: Path, out: Path) -> Path:
    is_in_place = is_same_file(file, out) and _is_jsonl(file)
    return resolve_outputs({"--out": out}, [file], marker=_OWN_COLUMNS[0], is_in_place=is_in_place)[0]


def _lines(file: Path, table: InputTable, labels: PublicLabels, skipped: list[BadRow]) -> Iterator[str]:
    with progress(None) as advance:
        for each in table:
            if isinstance(each, BadRow):
                skipped.append(each)
                continue
            added = labels.for_row(each.row.prompt, each.row.label, own_public_label(each.record))
            yield each.to_line(metadata=_metadata_column(each) | added) if added else each.to_line()
            advance()
    if not labels.made + labels.kept:
        raise UserError(
            f"None of the {labels.rows:,} labels in {file} can be split, so nothing was written. Each must parse, "
            f"and have two tests with different inputs. Or give the rows a metadata.{PUBLIC_LABEL} of your own."
        )


def _metadata_column(each: InputRow) -> dict[str, Any]:
    """Return a row's `metadata` column, without the other columns that reading moves into it."""
    given = each.record.mapping("metadata")
    return given if isinstance(given, dict) else {} if given is None else {"value": given}
