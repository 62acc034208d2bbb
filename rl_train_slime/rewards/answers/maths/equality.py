"""Whether two answers in LaTeX are equal: math-verify's opinion, less the cases in which it is too generous."""

import logging
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rl_train_slime.rewards.answers.maths.copying import is_plain_number

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limit is off.

# Its removal of units also takes the `ab` from `2ab`, and the second guess from `5 \text{ or maybe 6}`.
_WHOLE_BOX = LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)
_UNIT = re.compile(r"\\(?:text|textrm|mbox|mathrm)\s*\{(?P<words>(?:[A-Za-z\s./~-]|\^[23])*)\}(?:\^\d|\^\{\d\})?\Z")
_NO_UNIT = re.compile(
    r"(?i)\b(?:or|and|not|maybe|perhaps|more|less|least|most|[ap]\.?m|dozen|(?:hundred|thousand|tenth|\w+illion)\w*)\b"
    r"|^\s*(?:[iexyz]|squared|cubed)\s*$"
)
_RESPELLINGS = {
    r"\\mathrm\s*\{([ie])\}": r" \1",
    r"(?<=[0-9])\s+(?=i\b)": "",  # To it, `5 i` and `5i` have different symbols.
    r"(?<=[0-9)])(?<![_^][0-9])\s*(?=(?:\\left)?\(\s*[-0-9\\])": r"\\cdot ",  # It reads 4(3) as 4 + 3.
    "\u00b0": r"^\\circ ",
}
_SPACING = re.compile(r"(?<!\\)\\[,;: ]|\\(?:q?quad|displaystyle)\b|~")
_GROUPED_DIGITS = re.compile(r"(?<=[0-9])\\,(?=[0-9]{3}(?![0-9]))")
_SEVERAL_NUMBERS = re.compile(r"[0-9]+(?:\s+[0-9]+)+")  # math-verify would add them up.
_CLOSE = 1e-3
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Reading:
    text: str
    value: Any
    """None if it does not parse."""


@lru_cache(maxsize=64)
def read(latex: str) -> Reading:
    text = _SPACING.sub(" ", _GROUPED_DIGITS.sub("", latex)).strip().removesuffix(".").strip()
    for spelling, understood in _RESPELLINGS.items():
        text = re.sub(spelling, understood, text)
    if (unit := _UNIT.search(text)) and unit.start() and not _NO_UNIT.search(unit["words"]):
        text = text[: unit.start()]
    if _SEVERAL_NUMBERS.fullmatch(text):
        return Reading(text, None)
    # With the first match alone, a box that does not parse is not searched for a part that does.
    found = parse(f"\\boxed{{{text} }}", [_WHOLE_BOX], extraction_mode="first_match", parsing_timeout=None)
    normalised = next((each for each in found if isinstance(each, str)), text)
    return Reading("".join(normalised.split()), next((each for each in found if not isinstance(each, str)), None))


def are_equal(label: Reading, answer: Reading) -> bool:
    # Letters lose their case, so the label `N = n` would otherwise equal any identity.
    if label.value is None or answer.value is None or all(map(_is_identity, (label.value, answer.value))):
        return label.text == answer.text
    if is_plain_number(label.text) and not is_plain_number(answer.text.rpartition("=")[2]):
        return False
    return verify(label.value, answer.value, timeout_seconds=None) and not _are_far_apart(label.value, answer.value)


def _is_identity(value: Any) -> bool:
    return isinstance(value, sympy.Eq) and value.lhs == value.rhs


def _are_far_apart(label: Any, answer: Any) -> bool:
    """math-verify rounds, so that to it all tiny numbers are equal, and of `3 = 5` it reads only the 5."""
    try:
        has_percentage = any(each.has(sympy.UnevaluatedExpr) for each in (label, answer))
        scales = (1, 100, 0.01) if has_percentage else (1,)  # Its sign is optional.
        [expected] = _numbers_in(label)
        if isinstance(label, sympy.Eq) and isinstance(answer, sympy.Eq):  # `2x = 6` says what `x = 3` does.
            return False
        margin = _CLOSE * abs(expected) if expected != 0 else _ROUNDING
        return any(all(abs(expected - given * scale) > margin for scale in scales) for given in _numbers_in(answer))
    except (TypeError, AttributeError, ValueError, ArithmeticError, RecursionError):  # They are not both numbers.
        return False


def _numbers_in(value: Any) -> list[Any]:
    """The value itself, or the sides of its equations, where they are numbers."""
    if isinstance(value, sympy.Eq | sympy.And):
        return [number for part in value.args for number in _numbers_in(part)]
    return [value.doit().evalf()] if value.is_number else []
