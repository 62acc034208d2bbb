"""How hard each row is: by a column, by a reward's score for its reference, or by how a policy did on it."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee

from rl_train_slime.curation.audit.auditor import judging_part
from rl_train_slime.curation.curriculum.options import Options, is_ambiguous
from rl_train_slime.curation.inputs import Input
from rl_train_slime.curation.references import answer_to, as_response, reference_of
from rl_train_slime.engines.grading import grader_for
from rl_train_slime.errors import UserError
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards.catalogue import RULE_REWARDS

_LADDERS = (("easy", "medium", "hard"), ("introductory", "interview", "competition"))
_LEVELS = {word: float(level) for ladder in _LADDERS for level, word in enumerate(ladder, start=1)}
_NO_LEVEL = ("", "unknown", "unknown_difficulty", "none", "null", "nan", "n/a")
_NUMBERED_LEVEL = re.compile(r"level (\d+)")


@dataclass(frozen=True)
class Rating:
    value: float
    """In the source's own unit, which is the unit of --min and --max."""
    pass_rate: float | None = None


def by_column(inputs: Iterable[Input], column: str, options: Options) -> Iterator[tuple[Input, Rating | None]]:
    names = (column, f"metadata.{column}", f"extra_info.{column}")
    is_pass_rate = options.needs_pass_rate
    for each in inputs:
        try:
            each.record.check_number(given := each.record.word(*names), column)
        except ValueError as error:
            raise UserError(f"{each.record.place}: {error}.") from None
        try:
            value = level_of(given)
            if options.higher_is_easier is None and value is not None:
                _check_direction(column, given, options)
            if is_pass_rate and value is not None and not 0 <= value <= 1:
                raise ValueError(f"is {value:g}, which is no pass rate from 0 to 1. Use --min and --max instead")
        except ValueError as error:
            raise UserError(f"{each.record.place}: '{column}' {error}.") from None
        yield each, None if value is None else Rating(value, value if is_pass_rate else None)


def _check_direction(column: str, given: str, options: Options) -> None:
    """A wrong guess would train on the curriculum backwards."""
    if options.rises_with_ease if is_level_word(given) else is_ambiguous(column):
        raise ValueError("could run either way. Add --higher-is-easier or --higher-is-harder")


def is_level_word(given: str) -> bool:
    return given.casefold() in _LEVELS


def level_of(given: str) -> float | None:
    if (word := given.casefold()) in _NO_LEVEL:
        return None
    try:
        level = _LEVELS.get(word) or float(match[1] if (match := _NUMBERED_LEVEL.fullmatch(word)) else word)
    except ValueError:
        level = math.nan
    if not math.isfinite(level):
        raise ValueError(f"is {given!r:.40}, which is neither a number nor one of {', '.join(_LEVELS)}")
    return level


def by_reward(inputs: Iterable[Input], recipe: Recipe) -> Iterator[tuple[Input, Rating | None]]:
    inputs, ahead = tee(inputs)
    part = judging_part(recipe.reward)
    thinks = recipe.model.thinking or (part in RULE_REWARDS and part != "acecode")  # Its form has no thought.
    rows = (each.row for each in ahead if reference_of(each.row))
    with grader_for(recipe, recipe.reward, default_outage_seconds=None) as grader:
        answers = (answer_to(row, as_response(reference_of(row), part), after_thinking=thinks) for row in rows)
        verdicts = grader.stream(answers)
        for each in inputs:
            if not reference_of(each.row):
                yield each, None
            elif (verdict := next(verdicts)).reward is None:
                raise UserError(f"The grader failed on {each.name}, so nothing was written: {verdict.detail}")
            else:
                yield each, Rating(verdict.reward)
