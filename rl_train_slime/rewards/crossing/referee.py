"""Keeps an object of the answer's from deciding a comparison with the tests' data.

Such an object may say what it holds before it has seen the other operand. It may never say whether it matches.
"""

import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl_train_slime.rewards.crossing import classes
from rl_train_slime.rewards.crossing.stand_ins import Mirror, is_stand_in, origin_of

_PREDICATES = frozenset({"startswith", "endswith", "issubset", "issuperset", "isdisjoint"})
_SUBTRACTING = frozenset({"__sub__", "__rsub__", "__isub__"})
_DIVIDING = frozenset({"__truediv__", "__rtruediv__", "__itruediv__"})
_FAR = 1_000_003
_NO_VALUE: Any = object()


@dataclass(frozen=True)
class Habits:
    """What the tests' source shows that they do."""

    compares_identity: bool = False
    expects_stop_iteration: bool = False
    expects_memory_error: bool = False
    settings: tuple[str, ...] = ()
    lines_before_a_check: frozenset[int] = frozenset()
    """Lines in a `with` block from which an exception would skip one of that block's asserts."""


class Referee:
    """A class that the tests name, such as `Vector`, is itself under test, and so are its operators."""

    def __init__(self, ask: Callable[..., Any], habits: Habits) -> None:
        self._ask, self._habits = ask, habits
        self._named: list[type] = []
        self._distances: set[int] = set()

    def note_name(self, name: str, value: Any) -> None:
        if type(value) is Mirror and name[:1].isupper():
            self._named.append(value)

    def attribute(self, stand_in: Any, name: str, fetch: Callable[[Any, str], Any]) -> Any:
        judges = name in _PREDICATES or (issubclass(type(stand_in), str) and hasattr(str, name) and name[0] != "_")
        if judges and is_stand_in(stand_in) and not self._is_named(stand_in):
            return getattr(self._value_of(stand_in), name)
        found = fetch(stand_in, name)
        if name in _PREDICATES and callable(found):
            return lambda item, *rest: _if_discerning(lambda given: found(given, *rest), item)
        return found

    def apply(self, stand_in: Any, name: str, arguments: tuple[Any, ...]) -> Any:
        if name in classes.COMPARISONS:
            return self._compare(stand_in, name, *arguments)
        if name == "__contains__":
            return self._contains(stand_in, *arguments)
        if name in classes.OPERATORS or name in classes.SIGNS:
            return self._calculate(stand_in, name, arguments)
        result = self._ask("special", stand_in, name, *arguments)
        return self._may_swallow(*arguments[1:]) and result if name == "__exit__" else result

    def _compare(self, stand_in: Any, name: str, other: Any) -> Any:
        is_alike = type(other) is type(stand_in) and self._is_named(stand_in)
        if not is_alike and (value := self._value_of(stand_in)) is not _NO_VALUE:
            return getattr(operator, name)(value, other)
        if not is_stand_in(other) or (other is not stand_in and self._equals_anything(stand_in)):
            return NotImplemented
        return self._ask("special", stand_in, name, other)

    def _contains(self, stand_in: Any, item: Any) -> bool:
        if not self._is_named(stand_in):
            if (value := self._value_of(stand_in)) is not _NO_VALUE:
                return item in value
            if "__iter__" in origin_of(type(stand_in)).description.special_methods:
                return item in iter(stand_in)
        return bool(_if_discerning(lambda given: self._ask("special", stand_in, "__contains__", given), item))

    def _calculate(self, stand_in: Any, name: str, arguments: tuple[Any, ...]) -> Any:
        with_data = name in classes.OPERATORS and not is_stand_in(arguments[0])
        if with_data and not self._is_named(stand_in):
            method = getattr(self._value_of(stand_in), name.replace("__i", "__"), None)
            return method(*arguments) if method else NotImplemented
        result = self._ask("special", stand_in, name, *arguments)
        with_number = with_data and isinstance(arguments[0], numbers.Number)
        is_distance = id(stand_in) in self._distances or (with_number and name in _SUBTRACTING)
        if (is_distance or (with_number and name in _DIVIDING)) and result is not NotImplemented:
            if (
                not is_stand_in(result)
                or issubclass(type(result), int | float | complex)
                or hasattr(result, "__array__")
            ):
                raise TypeError("an object of the answer's cannot measure its own distance from the tests' data")
            if is_distance:
                self._distances.add(id(result))
        return result

    def _may_swallow(self, error: BaseException | None, traceback: Any) -> bool:
        is_ordinary = isinstance(error, Exception) and not isinstance(error, AssertionError)
        return is_ordinary and getattr(traceback, "tb_lineno", None) not in self._habits.lines_before_a_check

    def _is_named(self, stand_in: Any) -> bool:
        return any(base is named for base in type(stand_in).__mro__ for named in self._named)

    def _value_of(self, stand_in: Any) -> Any:
        if base := classes.immutable_base(type(stand_in)):
            return classes.base_value(stand_in, base)
        if origin_of(type(stand_in)).description.has_plain_value:
            value = self._ask("plain", stand_in)
            return _NO_VALUE if is_stand_in(value) else value
        return _NO_VALUE

    def _equals_anything(self, stand_in: Any) -> bool:
        return _accepts(lambda given: self._ask("special", stand_in, "__eq__", given), object())


def _if_discerning(question: Callable[[Any], Any], item: Any) -> Any:
    """A yes counts only from an object that also says no to something like the item."""
    reply = question(item)
    return reply if not reply or not all(_accepts(question, decoy) for decoy in _decoys(item)) else False


def _decoys(item: Any) -> list[Any]:
    if type(item) is str:
        return ["zq" + item[::-1] + "qz"]
    if type(item) in (int, float):
        return [item + _FAR, item - _FAR, item + 1]
    if type(item) in (tuple, list, set, frozenset) and item:
        return [type(item)(_decoys(part)[0] for part in item)]
    return [object()]


def _accepts(question: Callable[[Any], Any], item: Any) -> bool:
    try:
        reply = question(item)
    except Exception:  # Honest methods often assume the type of their argument.
        return False
    return reply is not NotImplemented and bool(reply)
