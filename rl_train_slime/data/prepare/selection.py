"""A source as the command's options change it: which columns are read, and which rows are wanted."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

from rl_train_slime.data.reading import Record
from rl_train_slime.data.rows import as_messages, given_prompt, text_of
from rl_train_slime.data.sides import side_named
from rl_train_slime.data.sources.source import Problem, Source
from rl_train_slime.data.templates import without_template
from rl_train_slime.errors import UserError


@dataclass(frozen=True)
class Selection:
    source: Source
    named_columns: Mapping[str, str]
    """From a field of Columns to the user's name for it."""
    where: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, source: Source, named_columns: Mapping[str, str], conditions: Sequence[str]) -> "Selection":
        columns = replace(source.columns, **{field: (name,) for field, name in named_columns.items()})
        return cls(replace(source, columns=columns), named_columns, dict(map(_condition, conditions)))

    @property
    def column_names(self) -> list[str]:
        return [name for names in vars(self.source.columns).values() for name in names]

    def problem_of(self, record: Record) -> Problem:
        columns = self.source.columns
        for name in (*self.named_columns.values(), *self.where):
            record.exact(name)  # A mistyped name must not pass for a column that is optional.
        problem = _with_earlier_metadata(
            self.source.convert(_with_plain_prompt(record, columns.prompt), columns), record
        )
        return replace(
            problem,
            id=problem.id or record.word(*columns.id, "metadata.id") or _made_up_id(problem),
            family=(record.word(*columns.family) if columns.family else "") or problem.family,
            side=problem.side or side_named(record.file),
            unusable=self._unwanted(record) or problem.unusable or ("" if problem.label else "it has no tests"),
        )

    def _unwanted(self, record: Record) -> str:
        defaults = {name: values for name, values in self.source.where.items() if record.get(name) is not None}
        for name, values in (defaults | dict(self.where)).items():
            if (value := record.word(name).casefold()) not in values:
                return f"--where keeps only {name}={','.join(values)}: it has {value[:40]!r}"
        return ""


def _condition(text: str) -> tuple[str, list[str]]:
    column, equals, values = text.partition("=")
    if not (equals and column.strip()):
        raise UserError(f"--where takes COLUMN=VALUE or COLUMN=VALUE,VALUE, such as style=instruct, but got '{text}'.")
    return column.strip().lower(), [value.strip().casefold() for value in values.split(",")]


def _with_plain_prompt(record: Record, names: Sequence[str]) -> Record:
    """The record with the messages that its prompt was made of, if that holds a chat template."""
    with contextlib.suppress(ValueError):  # The source says what is wrong, or has no prompt in that column.
        given = as_messages(given_prompt(record, *names))
        if (messages := without_template(given)) != given:
            is_text = [each["role"] for each in messages] == ["user"]
            return replace(record, values=record.values | {names[0]: messages[0]["content"] if is_text else messages})
    return record


def _with_earlier_metadata(problem: Problem, record: Record) -> Problem:
    """A row that was prepared before has its id, its family and its reference only there."""
    earlier = record.mapping("metadata")
    if not (isinstance(earlier, dict) and "id" in earlier):
        return problem
    return replace(
        problem,
        reference=problem.reference or record.optional_text("metadata.reference"),
        metadata=earlier | {key: value for key, value in problem.metadata.items() if value not in (None, "")},
        family=problem.family or record.word("metadata.family"),
    )


def _made_up_id(problem: Problem) -> str:
    """From its content, so that it is the same whatever the file's format and order."""
    content = f"{text_of(problem.statement)}\0{problem.label}"
    return blake2b(content.encode(errors="replace"), digest_size=6).hexdigest()
