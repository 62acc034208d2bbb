"""An answer that restates the question equals the label too. These find the ways to be paid for no work."""

import re

_NUMBER = r"[-+]?(?:[0-9][0-9,]*+\.?[0-9]*+|\.[0-9]++)"
_ARGUMENT = rf"(?:\{{{_NUMBER}\}}|[0-9])"
_PLAIN = re.compile(
    rf"""[-+]?(?:
        (?:{_NUMBER})?\\[cdt]?frac{_ARGUMENT}{{2}}
      | {_NUMBER}(?:/{_NUMBER}|[eE]{_NUMBER}|_{_ARGUMENT})?
      | (?:{_NUMBER}(?:\\times|\\cdot))?10\^{_ARGUMENT}
    )""",
    re.VERBOSE,
)
_ORNAMENT = re.compile(r"\^\{?\\circ\}?|\\?[%$]|\\!|\{,\}")
_WRAPPED = re.compile(r"(?:\\(?:text|math)[a-z]*)?\{(.*)\}|(?:\\left)?\((.*?)(?:\\right)?\)")
_FORMULA = re.compile(r"\$([^$]{1,1000})\$|\\\[(.{1,1000}?)\\\]|\\\((.{1,1000}?)\\\)", re.DOTALL)
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|text\w*|[,;!])|(?<=\\)[dt](?=frac|binom)|[\s{}.,$]")


def is_plain_number(text: str) -> bool:
    """With no sum left to do: whole, decimal, a fraction or in scientific notation. `text` has no spaces."""
    bare = _ORNAMENT.sub("", text)
    wrapped = _WRAPPED.fullmatch(bare)
    return bool(_PLAIN.fullmatch((wrapped[1] or wrapped[2] or "") if wrapped else bare))


def formulas_in(prompt: str) -> list[str]:
    return ["".join(groups) for groups in _FORMULA.findall(prompt)]


def repeats_the_question(box: str, label: str, prompt: str) -> bool:
    """Unless the label does too, as when one of the question's formulas is to be chosen."""
    given, expected = (_LAYOUT.sub("", text) for text in (box, label))
    if given in expected or given.lstrip("-").isalnum():  # A number or a name may be in the question by chance.
        return False
    formulas = {_LAYOUT.sub("", formula) for formula in formulas_in(prompt)}
    return given in formulas and expected not in formulas
