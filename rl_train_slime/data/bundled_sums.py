"""Generated sums, which the rewards that run no code have in place of the bundled programming problems."""

import itertools
import json
from typing import Any

_HELD_OUT_EVERY = 5
_TRIPLES = list(itertools.combinations(range(2, 15), 3))
_BOXED = "Put the result in \\boxed{}."
# For each reward, how its prompt ends, and how a reply gives a result.
FORMS = {
    "gsm8k": ("End with #### and the result.", "#### {}"),
    "math": (_BOXED, "\\boxed{{{}}}"),
    "truthrl": (f"{_BOXED} If you are unsure, put I don't know there.", "\\boxed{{{}}}"),
    "exact": ("Put the result between <answer> and </answer>.", "<answer>{}</answer>"),
    "countdown": (
        "Think between <think> and </think>, then put the expression between <answer> and </answer>.",
        "<think>Multiply, then add.</think>\n<answer>{}</answer>",
    ),
}


def sum_rows(reward: str, *, held_out: bool) -> list[dict[str, Any]]:
    chosen = (triple for place, triple in enumerate(_TRIPLES) if (place % _HELD_OUT_EVERY == 0) == held_out)
    return [_row(reward, *triple) for triple in chosen]


def _row(reward: str, first: int, second: int, third: int) -> dict[str, Any]:
    expression, value = f"{first} * {second} + {third}", first * second + third
    question, label, result = f"What is {expression}?", str(value), str(value)
    if reward == "countdown":
        question = f"Make {value} from {third}, {first} and {second} with + - * /, using each once."
        label, result = json.dumps({"numbers": [third, first, second], "target": value}), expression
    elif reward == "truthrl":
        label = json.dumps({"problem": question, "target": [result]})
    ending, reply = FORMS[reward]
    metadata = {"id": f"sums/{first}-{second}-{third}", "reference": reply.format(result)}
    return {"prompt": f"{question} {ending}", "label": label, "metadata": metadata}
