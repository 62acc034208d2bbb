"""Recognize the tests that a prompt already shows."""

import ast
import re

from rl_train_slime.rewards.code.splitting.base import Check
from rl_train_slime.rewards.code.syntax import parse_python

# Such as '' or '!?'. Its neighbours tell it from a docstring's quotes, and from the gap between two strings.
_WORDLESS_STRING = r"(?<![^\s(\[{,:=>`])'[^\w'\n]*'(?![^\s)\]},:;.`])"
_TOKEN = re.compile(rf"-?\d+(?:\.\d+)?|\w+|[\[\]]|{{}}|{_WORDLESS_STRING}")
# Neither `nums =` nor the number in `Sample Output 2` is part of an example.
_CAPTION = re.compile(r"\b[a-z_]\w* *=(?![=>])|\b(?:input|output|example) *#?\d+(?= *[-:\r\n])")
_WORDS_BETWEEN = r"(?:[^\W\d]\w* ){0,4}"  # Such as `should return`.
_ASSERT_LINE = re.compile(r"^[ \t>]*(assert\b.*)", re.MULTILINE)


class PromptExamples:
    """A prompt's asserts, doctests and sample inputs, whatever their spacing, quotes and captions."""

    def __init__(self, prompt: str) -> None:
        trees = filter(None, map(parse_python, _ASSERT_LINE.findall(prompt)))
        self._asserts = {ast.unparse(tree) for tree in trees}
        self._tokens = f" {_tokens(prompt)}"

    def shows(self, check: Check) -> bool:
        """Return whether the label says so, or the prompt has the assert, or the input followed by its result."""
        if check.is_shown or check.source in self._asserts:
            return True
        if not check.example or len(check.example.given) + len(check.example.expected) > 4 * len(self._tokens):
            return False
        given, expected = map(_tokens, check.example)
        if not (given and expected and f" {given}" in self._tokens):
            return False
        return bool(re.search(rf"(?<!\d) {re.escape(given)}{_WORDS_BETWEEN}{re.escape(expected)}", self._tokens))


def _tokens(text: str) -> str:
    """Return the numbers, words, square brackets and values without a word, each followed by a space."""
    plain = _CAPTION.sub(" ", text.casefold().replace('"', "'"))
    return "".join(f"{token} " for token in _TOKEN.findall(plain))
