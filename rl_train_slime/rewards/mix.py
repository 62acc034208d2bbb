"""Reads a reward's name, which may be a weighted sum such as `kodcode + 0.5*coderm`."""

import re

from rl_train_slime.errors import UserError

MOST_PARTS = 8
# Within these, a weighted sum of ordinary rewards neither overflows nor vanishes in a trainer's floats.
_LIGHTEST, _HEAVIEST = 1e-12, 1e12
_TERM = re.compile(
    r"\s*(?P<sign>[+-]?)\s*(?:(?P<weight>(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)\s*\*\s*)?"
    r"(?P<part>[^\s+*-]+)\s*(?=[+-]|\Z)"
)


def parts_of(name: str) -> dict[str, float]:
    """Each part's weight, in the order written. Whether the parts exist is `check_name`'s concern."""
    weights: dict[str, float] = {}
    position = 0
    while position < len(name) or not weights:
        if not (term := _TERM.match(name, position)):
            rest = name[position:].strip()
            raise _mistake(name, f"'{rest}' does not start with NAME or NUMBER*NAME" if rest else "it is empty")
        part, weight = term["part"], float(term["sign"] + (term["weight"] or "1"))
        if part in weights:
            raise _mistake(name, f"'{part}' appears twice")
        if not _LIGHTEST <= abs(weight) <= _HEAVIEST:
            raise _mistake(name, f"the size of the weight of '{part}' is not between {_LIGHTEST:g} and {_HEAVIEST:g}")
        weights[part], position = weight, term.end()
    if len(weights) > MOST_PARTS:
        raise _mistake(name, f"it has {len(weights)} parts, and the most is {MOST_PARTS}")
    return weights


def is_mix(name: str) -> bool:
    """One part with a weight is a mix too."""
    return name not in parts_of(name)


def _mistake(name: str, cause: str) -> UserError:
    return UserError(
        f"The reward '{name}' is not valid: {cause}. Write one name, or a sum such as kodcode+0.5*coderm, "
        "with each weight before its name."
    )
