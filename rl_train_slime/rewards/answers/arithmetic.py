"""Works out an expression of whole numbers, brackets and the four operations, exactly and without recursion."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable
from fractions import Fraction

OPERATIONS: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
_NEGATION = "negation"
_BINDING = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2, _NEGATION: 3}
_NUMBER = re.compile("[0-9]+")
_FOREIGN = re.compile(r"[^0-9+\-*/()\s]")
_TOKEN = re.compile(r"[0-9]+|\S")


def value_of(expression: str, numbers: Iterable[int]) -> Fraction:
    """Raises ValueError, with what is wrong, unless it is well formed and uses each of `numbers` once."""
    if foreign := _FOREIGN.search(expression):
        raise ValueError(f"has {foreign[0]!r}, which is no digit, bracket or one of + - * /")
    # Compared as text and before any sum, so that the response cannot choose how large the values get.
    if Counter(_NUMBER.findall(expression)) != Counter(map(str, numbers)):
        raise ValueError("does not use each given number once")
    try:
        return _evaluate(_TOKEN.findall(f"({expression})"))
    except ZeroDivisionError:
        raise ValueError("divides by zero") from None


def _evaluate(tokens: list[str]) -> Fraction:
    values: list[Fraction] = []
    waiting: list[str] = []
    wants_value = True
    for position, token in enumerate(tokens):
        if position and not waiting:
            raise ValueError("closes a bracket that it never opened")
        if wants_value and token.isdigit():
            values.append(Fraction(int(token)))
            wants_value = False
        elif wants_value and (token == "(" or (token == "-" and waiting[-1] != _NEGATION)):
            waiting.append(token if token == "(" else _NEGATION)
        elif not wants_value and token == ")":
            _apply(waiting, values, _BINDING["+"])
            waiting.pop()
        elif not wants_value and token in OPERATIONS:
            _apply(waiting, values, _BINDING[token])
            waiting.append(token)
            wants_value = True
        else:
            raise ValueError("lacks a number" if wants_value else "lacks an operation")
    if waiting:
        raise ValueError("leaves a bracket open")
    return values[0]


def _apply(waiting: list[str], values: list[Fraction], binding: int) -> None:
    """Carry out the waiting operations that bind at least this tightly."""
    while _BINDING[waiting[-1]] >= binding:
        symbol, right = waiting.pop(), values.pop()
        values.append(-right if symbol == _NEGATION else OPERATIONS[symbol](values.pop(), right))
