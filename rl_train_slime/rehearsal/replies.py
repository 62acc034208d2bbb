"""What a tiny model is taught to say: wrong answers in the form that a reward reads, and replies with no answer."""

from collections.abc import Sequence

from rl_train_slime.data.bundled_sums import FORMS

_PROGRAMS = [f"def solve(x):\n    return {value}" for value in ("x", "None", "[]")]
_CODE_FORMS = {
    "coder1": "<think>Easy.</think>\n<answer>\n```python\n{}\n```\n</answer>",
    "acecode": "<reasoning>Easy.</reasoning>\n<answer>\n{}\n</answer>",
}
_FENCED = "Easy.</think>\n```python\n{}\n```"
_EXCUSES = [f"Hard.</think>\nI {excuse}." for excuse in ("do not know", "would rather not", "need more time")]
# truthrl gives a wrong answer what it gives none, so it takes an abstention to make its values differ. An answer
# is the likelier, so that greedy replies reach the judge too.
_RESULTS = {"truthrl": ("I don't know",) * 2 + ("20",) * 5, "countdown": ("2 * 3 + 4", "2 + 3", "4 * 5 + 6")}


def replies_for(rewards: Sequence[str]) -> list[str]:
    for reward in rewards:
        if reward in _CODE_FORMS:
            return [*map(_CODE_FORMS[reward].format, _PROGRAMS), *_EXCUSES]
        if reward in FORMS:
            form = FORMS[reward][1]
            form = form if "</think>" in form else f"Easy.</think>\n{form}"
            return [*map(form.format, _RESULTS.get(reward, ("10", "20", "30"))), *_EXCUSES]
    return [*map(_FENCED.format, _PROGRAMS), *_EXCUSES]
