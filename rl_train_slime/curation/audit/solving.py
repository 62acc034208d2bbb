"""Searches for the answer to a Countdown puzzle, since the data sets come without one."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache

from rl_train_slime.rewards.answers.countdown import Puzzle

MOST_SEARCHED = 6
"""Numbers in a puzzle. Each one more takes about thirty times as long."""

_Numbers = tuple[int, ...]


def solution_of(puzzle: Puzzle) -> str | None:
    """None only if there is none. A minus sign before a number reaches no other target, so none is tried."""

    @cache
    def reachable(numbers: _Numbers) -> dict[Fraction, str]:
        if len(numbers) == 1:
            return {Fraction(numbers[0]): str(numbers[0])}
        return {
            value: expression
            for some, others in _splits(numbers)
            for one in reachable(some).items()
            for other in reachable(others).items()
            for value, expression in _combined(*one, *other)
        }

    numbers, target = tuple(sorted(puzzle.numbers)), Fraction(puzzle.target)
    if len(numbers) == 1:
        return reachable(numbers).get(target)
    # The last step is worked backwards from the target, which saves the largest of the tables.
    for some, others in _splits(numbers):
        table = reachable(others)
        for one, text in reachable(some).items():
            needed = [next(iter(table)), *(value for value, _ in _combined(one, "", target, ""))]
            for other in filter(table.__contains__, needed):
                if found := dict(_combined(one, text, other, table[other])).get(target):
                    return found
    return None


def _splits(numbers: _Numbers) -> list[tuple[_Numbers, _Numbers]]:
    """Each way of parting them in two, with the smaller part first."""

    def chosen(mask: int) -> _Numbers:
        return tuple(number for place, number in enumerate(numbers) if mask >> place & 1)

    pairs = ((chosen(mask), chosen(~mask)) for mask in range(1, 1 << (len(numbers) - 1)))
    return sorted({(some, others) if len(some) <= len(others) else (others, some) for some, others in pairs})


def _combined(one: Fraction, left: str, other: Fraction, right: str) -> Iterator[tuple[Fraction, str]]:
    yield one + other, f"({left} + {right})"
    yield one * other, f"({left} * {right})"
    yield one - other, f"({left} - {right})"
    yield other - one, f"({right} - {left})"
    if other:
        yield one / other, f"({left} / {right})"
    if one:
        yield other / one, f"({right} / {left})"
