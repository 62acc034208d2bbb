"""When two short answers are plainly the same, and when one only says that the model does not know.

A miss costs a question to the judge, while a false match pays for a wrong answer. So whatever may carry meaning stays.
"""

import re
import unicodedata

_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'") | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
)
_STYLED = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|mbox|emph)\s*\{([^{}]*)\}")
_LAYOUT = re.compile(r"\\(?:displaystyle|[()\[\]!])")
_SPACE = re.compile(r"\\(?:[\s,;:]|q?quad(?![a-zA-Z]))|(?<=\S)~(?=\S)")
_ESCAPE = re.compile(r"\\(?=[%$&#_'])")
_DEEPEST_WRAPPING = 4
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d]|,\d)")
# "A" may be an answer by itself, the first of several letters, or a name, as in "hepatitis A virus" and "A minor".
_ARTICLE = re.compile(
    r"(?:(?<![\w.'-])(?:an|the)|\A[\"(]?a(?! (?:major|minor|sharp|flat|positive|negative|and|or)\b)) (?=\W*\w\S)"
)
_MARK = re.compile(
    r"""(?P<meaningful>
        (?<=\d)[^\w\s]+(?=\d)  # 1.5, 1/2, 2-1
      | (?<!\w)-(?=\s?\.?\d)   # -5
      | (?<![\w.])\.(?=\d)     # .5
      | (?<=\w)-(?!\S)         # AB-
      | (?<!\S)-(?=\w)         # -x
      | [%\#]
    ) | [^\w\s]""",
    re.VERBOSE,
)
_ABSTENTION = re.compile(
    r"(?:(?:im |i am )?sorry |unfortunately )?(?:but )?(?:i )?(?:really )?do(?:nt| not) know"
    r"(?: answer(?: to (?:this |that )?question)?| that| this)?(?: sorry)?"
)


def unwrapped(text: str) -> str:
    """Without the LaTeX that only sets its style, and without characters that cannot be seen."""
    text = _ESCAPE.sub("", _SPACE.sub(" ", _LAYOUT.sub("", text))).replace("{,}", ",")
    for _ in range(_DEEPEST_WRAPPING):
        text = _STYLED.sub(r"\1", text)
    return "".join(filter(str.isprintable, " ".join(text.split()))).strip()


def normalised(text: str) -> str:
    """Without case, articles, and punctuation other than a number's. One that has nothing else stays as it is."""
    plain = unicodedata.normalize("NFC", unwrapped(text).casefold()).translate(_LOOKALIKES)
    bare = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), plain.replace("$", ""))
    return " ".join(_MARK.sub(_kept, _ARTICLE.sub("", bare)).split()) or plain


def is_abstention(normalised_text: str) -> bool:
    """The whole of it. With a guess beside it, a wrong answer would cost nothing."""
    return bool(_ABSTENTION.fullmatch(normalised_text))


def _kept(mark: re.Match[str]) -> str:
    return mark[0] if mark["meaningful"] or not unicodedata.category(mark[0]).startswith("P") else ""
