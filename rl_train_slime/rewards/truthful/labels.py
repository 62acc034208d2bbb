"""A question with the answers that count as right, and the label that holds them."""

import json
from dataclasses import dataclass
from typing import Any

MOST_CHARACTERS = 16_000


@dataclass(frozen=True)
class Truth:
    question: str
    """Empty if the label has only answers."""
    targets: tuple[str, ...]

    @classmethod
    def of_label(cls, label: str) -> "Truth":
        """JSON, or one answer as plain text. Raises ValueError."""
        if len(label) > 12 * MOST_CHARACTERS:  # JSON may take twelve characters to write one.
            raise ValueError(_too_long())
        try:
            # Numbers stay as they were written.
            value = json.loads(label, parse_int=str, parse_float=str, parse_constant=str)
        except (ValueError, RecursionError):
            if label.lstrip().startswith(("{", "[")):
                raise ValueError("the label starts as JSON does, but is not JSON") from None
            value = label
        return cls.of(label if isinstance(value, bool) else value)

    @classmethod
    def of(cls, value: Any) -> "Truth":
        """From an object with `problem` and `target`, or from a `target` alone. Raises ValueError."""
        question, given = (value.get("problem") or "", value.get("target")) if isinstance(value, dict) else ("", value)
        targets = [each for each in (given if isinstance(given, list) else [given]) if each is not None]
        if not (isinstance(question, str) and all(type(each) in (str, int, float) for each in targets)):
            raise ValueError("the label's 'problem' must be text, and its 'target' text or a list of texts")
        if not (kept := tuple(dict.fromkeys(text for each in targets if (text := str(each).strip())))):
            raise ValueError("the label has no 'target'")
        if len(question) + sum(map(len, kept)) > MOST_CHARACTERS:
            raise ValueError(_too_long())
        return cls(question.strip(), kept)

    def as_label(self) -> str:
        return json.dumps({"problem": self.question, "target": self.targets})


def _too_long() -> str:
    return f"the label has more than {MOST_CHARACTERS:,} characters, which is the limit"
