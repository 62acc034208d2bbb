"""Refuses numbers that are too long to work with, or that a spreadsheet wrote in a way that can be misread."""

import re

from rl_train_slime.data.reading.limits import INTEGER_DIGITS

TOO_MANY_DIGITS = f"has a number of over {INTEGER_DIGITS:,} digits, which is the limit"
_STRING_OR_DIGITS = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?|([0-9]++)""", re.DOTALL)
_WITH_EXPONENT = re.compile(r"\s*+[-+]?[0-9.]++[eE][-+]?0*+([0-9]++)\s*+")
_FINAL_NUMBER = re.compile(r"(?:\A|####|\\boxed\{)[-+\u2212\s$€£]*+([0-9][0-9.,]*+)[\s$€£%}]*+\Z")
_WITH_DECIMAL_COMMA = re.compile(r"[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]+)?|[0-9]+,[0-9]+")


def has_too_many_digits(text: str) -> bool:
    """Whether JSON, Python or a bare number is beyond the limit. Digits in quotes are text, such as a test's input."""
    half = INTEGER_DIGITS // 2
    # Such a number covers one of these pieces, and ruling that out takes a fraction of the time of a search.
    if not any(text[start : start + half].isdigit() for start in range(0, len(text) - half, half)):
        return False
    return any(token.end(1) - token.start(1) > INTEGER_DIGITS for token in _STRING_OR_DIGITS.finditer(text))


def check_digits(text: str, column: str) -> None:
    """Raise ValueError for a number beyond the limit, even one as short as 1e999999999."""
    power = _WITH_EXPONENT.fullmatch(text)
    if has_too_many_digits(text) or (power and float(power[1]) >= INTEGER_DIGITS):
        raise ValueError(f"'{column}' {TOO_MANY_DIGITS}")


def check_unambiguous(text: str, column: str) -> None:
    """Raise ValueError for a number such as 1.250, which is 1250 wherever spreadsheets separate by semicolons."""
    if (number := _FINAL_NUMBER.search(text)) and _WITH_DECIMAL_COMMA.fullmatch(number[1]):
        raise ValueError(
            f"'{column}' has {number[1]:.40}, which is ambiguous in a CSV file with semicolons, where a comma may mark "
            "decimals and a point thousands; write it as in 1250 or 1.25, or save the file with commas or as JSONL"
        )
