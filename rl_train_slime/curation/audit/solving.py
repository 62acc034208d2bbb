"""Searches for the answer to a Countdown puzzle, since the data sets come without one."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache, partial

from rl_train_slime.rewards.answers.countdown import Puzzle

MOST_SEARCHED = 6
"""Numbers in a puzzle. The work grows faster than their factorial."""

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

    def search(numbers: _Numbers, target: Fraction) -> str | None:
        """The last step is worked backwards from the target, which saves the largest of the tables."""
        for some, others in _splits(numbers):
            find = partial(search, others) if len(some) == 1 and len(others) > 3 else reachable(others).get
            for one, left in reachable(some).items():
                # With a 0, any value of the others may do, such as their sum.
                for other in (*(value for value, _ in _combined(one, "", target, "")), Fraction(sum(others))):
                    if (right := find(other)) and (found := dict(_combined(one, left, other, right)).get(target)):
                        return found
        return None

    numbers, target = tuple(sorted(puzzle.numbers)), Fraction(puzzle.target)
    return search(numbers, target) if len(numbers) > 1 else reachable(numbers).get(target)


def _splits(numbers: _Numbers) -> list[tuple[_Numbers, _Numbers]]:
    """Each way of parting them in two, with the smaller part first. The evenest, which are quickest, lead."""

    def chosen(mask: int) -> _Numbers:
        return tuple(number for place, number in enumerate(numbers) if mask >> place & 1)

    pairs = ((chosen(mask), chosen(~mask)) for mask in range(1, 1 << (len(numbers) - 1)))
    splits = {(some, others) if len(some) <= len(others) else (others, some) for some, others in pairs}
    return sorted(splits, key=lambda split: (len(split[1]), split))


def _combined(one: Fraction, left: str, other: Fraction, right: str) -> Iterator[tuple[Fraction, str]]:
    yield one + other, f"({left} + {right})"
    yield one * other, f"({left} * {right})"
    yield one - other, f"({left} - {right})"
    yield other - one, f"({right} - {left})"
    if other:
        yield one / other, f"({left} / {right})"
    if one:
        yield other / one, f"({right} / {left})"
