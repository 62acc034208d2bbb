"""Cut the public part out of a label: the few tests whose failures a model may see. Nothing is run.

A test is a distinct input to the solution, so checks that repeat one count once.
"""

import contextlib
import warnings
from collections.abc import Sequence

from rl_train_slime.rewards.code.splitting.base import Check, SplittableLabel, digest
from rl_train_slime.rewards.code.splitting.cases import CasesLabel
from rl_train_slime.rewards.code.splitting.contest import ContestCases
from rl_train_slime.rewards.code.splitting.examples import PromptExamples
from rl_train_slime.rewards.code.splitting.python_label import PythonLabel
from rl_train_slime.rewards.code.syntax import PARSE_ERRORS
from rl_train_slime.rewards.contest.label import ContestLabel, is_contest_label
from rl_train_slime.sandbox.harness.label_formats import looks_like_cases, unwrap_label

_MAX_SEEDED = 5
_MAX_CANDIDATES = 64  # Trying one may take a pass over the whole label.
_LONG_CHARACTERS = 1000  # Feedback would have to cut such a test short.


def public_label(label: str, prompt: str, seed: int) -> str | None:
    """Return a label of the same format with a few of the tests, or None if the tests cannot be split.

    They are those that the prompt shows, or else a third, chosen by the seed. At least half stay private.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # About the tests' escape sequences.
            parsed = _parse(label)
            chosen = _choose(
                parsed, PromptExamples(prompt), digest(seed, *(min(each.inputs) for each in parsed.checks))
            )
            return parsed.cut(chosen) if chosen else None
    except PARSE_ERRORS:
        return None


def has_private_tests(label: str, public: str) -> bool:
    """Return whether the label gives the solution an input that the public part does not.

    If either cannot be read as tests of the same kind, any difference between them counts.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = _parse(label)
            part = PythonLabel(public, whole.solution_names) if isinstance(whole, PythonLabel) else _parse(public)
    except PARSE_ERRORS:
        return label.split() != public.split()
    if not whole.checks:
        return label.split() != public.split()
    exposed = {each for check in part.checks for each in check.inputs}
    return any(not check.inputs <= exposed for check in whole.checks)


def _parse(label: str) -> SplittableLabel:
    if is_contest_label(label):
        with contextlib.suppress(ValueError):  # Other layouts may have a key such as `time_limit` too.
            return ContestCases(ContestLabel.parse(label))
    source = unwrap_label(label)
    return CasesLabel(source) if looks_like_cases(source) else PythonLabel(label)


def _choose(label: SplittableLabel, examples: PromptExamples, seed: str) -> list[int]:
    """Return the checks to make public, or none if any would expose over half of the tests."""
    checks = label.checks
    eligible = [at for at, check in enumerate(checks) if check.is_eligible]
    count = len({check.inputs for check in checks})
    shown = [at for at in eligible if examples.shows(checks[at])]
    shuffled = sorted(eligible, key=lambda at: (_is_long(checks[at]), digest(seed, *sorted(checks[at].inputs))))
    # Where each test needs those before it, only the first few fit.
    seeded = [*shuffled[:_MAX_CANDIDATES], *eligible[:_MAX_SEEDED]]
    return (
        _fill(label, shown[:_MAX_CANDIDATES], count // 2)
        or _fill(label, seeded, min(max(count // 3, 1), count // 2, _MAX_SEEDED))
        or _fill(label, seeded, count // 2)[:1]
    )


def _fill(label: SplittableLabel, candidates: Sequence[int], most: int) -> list[int]:
    """Take each candidate that leaves at most `most` tests exposed, with those that it brings along."""
    tests = {check.inputs for check in label.checks}
    chosen: list[int] = []
    for candidate in dict.fromkeys(candidates):
        exposed = label.exposed_by([*chosen, candidate])
        if exposed is not None and sum(test <= exposed for test in tests) <= most:
            chosen.append(candidate)
    return chosen


def _is_long(check: Check) -> bool:
    return sum(map(len, check.example or ())) > _LONG_CHARACTERS
