"""The error that users see as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the valid choice nearest to `word`."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'?" if nearest else ""


def refuse_if_any(heading: str, problems: Sequence[str]) -> None:
    """Report every problem in one error, so that users do not meet them one launch at a time."""
    if problems:
        raise UserError("\n".join([heading, *(f"  - {problem}" for problem in problems)]))
