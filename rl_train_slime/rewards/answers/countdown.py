"""The reward for reaching a target with given numbers."""

import json
import re
from dataclasses import dataclass
from typing import Self

from rl_train_slime.rewards.answers.arithmetic import value_of
from rl_train_slime.rewards.answers.final_answer import (
    FinalAnswer,
    UnreadableLabel,
    after_thinking,
    answer_block,
    quoted,
)
from rl_train_slime.rewards.contract import Answer, Status, Verdict, label_text
from rl_train_slime.rewards.extraction import whole_reply
from rl_train_slime.rewards.tags import last_boxed, last_tagged, reasons_then_answers

MOST_NUMBERS = 32
_WHOLE = re.compile(r"[0-9]{1,18}")
_LATEX = {r"\times": "*", r"\cdot": "*", r"\div": "/", r"\left(": "(", r"\right)": ")"}


@dataclass(frozen=True)
class Puzzle:
    numbers: tuple[int, ...]
    target: int

    @classmethod
    def of(cls, numbers: object, target: object) -> Self:
        """`numbers` is a list, or text such as `8,73,96`. Raises ValueError."""
        if isinstance(numbers, str):
            numbers = numbers.strip().removeprefix("[").removesuffix("]").split(",")
        if not isinstance(numbers, list) or not 0 < len(numbers) <= MOST_NUMBERS:
            raise ValueError(f"a puzzle needs a list of 1 to {MOST_NUMBERS} numbers")
        return cls(tuple(map(_whole, numbers)), _whole(target))

    @classmethod
    def of_label(cls, label: str) -> Self:
        try:
            given = json.loads(label)
            return cls.of(given["numbers"], given["target"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise UnreadableLabel(label, 'JSON of whole numbers such as {"numbers": [2, 3], "target": 6}') from None

    def label(self) -> str:
        return json.dumps({"numbers": self.numbers, "target": self.target})


class Countdown(FinalAnswer):
    """1 for an expression that uses each number once and equals the target, plus up to 0.1 for the form."""

    def score(self, answer: Answer) -> Verdict:
        puzzle = Puzzle.of_label(label_text(answer))
        expression = answer_block(answer)
        if expression is None and _asks_for_a_box(str(answer.prompt)):
            expression = _in_plain_signs(last_boxed(after_thinking(answer)))
        form = _form(answer, has_answer=expression is not None) / 10
        if not expression or expression.isspace():
            return Verdict(form, Status.NO_ANSWER, detail="no expression in an <answer> block after the thinking")
        try:
            value = value_of(expression, puzzle.numbers)
        except ValueError as flaw:
            return Verdict(form, Status.FAILED, detail=f"{quoted(expression)} {flaw}")
        if value != puzzle.target:
            return Verdict(form, Status.FAILED, detail=f"{quoted(expression)} is {value}, not {puzzle.target}")
        return Verdict(1 + form, Status.PASSED)


def _form(answer: Answer, *, has_answer: bool) -> float:
    text = whole_reply(answer)
    if reasons_then_answers(text, "think", between="\n"):
        return 1.0
    has_answer = has_answer or last_tagged(text, "answer") is not None
    return 0.1 * (last_tagged(text, "think") is not None) + 0.5 * has_answer


def _asks_for_a_box(prompt: str) -> bool:
    """Some published files do, and a model that obeyed them would otherwise never be rewarded."""
    return "\\boxed" in prompt and "<answer>" not in prompt


def _in_plain_signs(latex: str | None) -> str | None:
    for command, sign in _LATEX.items():
        latex = latex and latex.replace(command, sign)
    return latex


def _whole(value: object) -> int:
    """A table may hold a whole number as a float, or as text."""
    text = str(value).strip().removesuffix(".0")
    if not _WHOLE.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a whole number of up to 18 digits")
    return int(text)
