"""The names that a label's tests expect from an answer, found as the grader finds them, with nothing run."""

import ast
import typing
import warnings
from dataclasses import dataclass

from rl_train_slime.rewards.harness.case_lists import looks_like_cases, may_name_a_function, read_cases
from rl_train_slime.rewards.harness.label_forms import script_of, unwrapped
from rl_train_slime.rewards.harness.lending import HOME_OF
from rl_train_slime.rewards.harness.names import Uses
from rl_train_slime.rewards.harness.needs import MODULE_ALIASES, UNIMPORTED_MODULES

MAX_PARSED_CHARACTERS = 1 << 20
"""A tree takes a few hundred times the memory of its source."""
UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_LIBRARIES = frozenset({*UNIMPORTED_MODULES, *MODULE_ALIASES, *HOME_OF, *typing.__all__})


@dataclass(frozen=True)
class Expectations:
    names: frozenset[str] = frozenset()
    own: frozenset[str] = frozenset()
    """Those of them that the answer is to define, where the others are libraries' that it is to import."""
    attributes: frozenset[str] = frozenset()
    """Every attribute that the tests use, of any object."""


def expectations_of(label: str, prompt: str) -> Expectations:
    """Nothing for a label that is not tests. Raises one of UNREADABLE for tests that do not parse."""
    label = unwrapped(label)
    if looks_like_cases(label):
        function = read_cases(label).function if may_name_a_function(label) else None
        return Expectations(names := frozenset(filter(None, [function])), names)
    if len(label) > MAX_PARSED_CHARACTERS or not ("assert" in label or "def test" in label):
        return Expectations()
    with warnings.catch_warnings(action="ignore"):  # About the tests' escape sequences.
        source = script_of(label)
        nodes = list(ast.walk(ast.parse(source)))
        expected = Uses(source, nodes).expected(prompt)
    attributes = frozenset(node.attr for node in nodes if isinstance(node, ast.Attribute))
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    # A module cannot be called, so a function that the tests call may well be named `select` or `calendar`.
    own = (expected.wanted - _LIBRARIES) | (expected.wanted & called & (expected.under_test | UNIMPORTED_MODULES))
    return Expectations(expected.wanted, own, attributes)
