"""The error that users see as one message, without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence

NAMES_SHOWN = 4


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the valid choice nearest to `word`."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'?" if nearest else ""


def some_of(names: Iterable[str]) -> str:
    """The first few, so that a message stays short."""
    distinct = list(dict.fromkeys(names))
    return "; ".join(distinct[:NAMES_SHOWN]) + (f" and {more} more" if (more := len(distinct[NAMES_SHOWN:])) else "")


@contextlib.contextmanager
def noted_in(problems: list[str]) -> Iterator[None]:
    """Add the block's UserError, if it raises one, to `problems` and carry on."""
    try:
        yield
    except UserError as error:
        problems.append(str(error))


def printable(text: str) -> str:
    """A message can quote a model or a file, whose escape codes must not reach the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def refuse_if_any(heading: str, problems: Sequence[str]) -> None:
    """Report every problem in one error, so that users do not meet them one launch at a time."""
    if problems:
        items = ("  - " + problem.replace("\n", "\n    ") for problem in dict.fromkeys(problems))
        raise UserError("\n".join([heading, *items]))
