"""What a label's source says about its row, found as the judge finds it, with nothing run or imported."""

import ast
import warnings
from typing import NamedTuple

from rl_train_slime.rewards.harness.assert_script import AssertScript
from rl_train_slime.rewards.harness.case_lists import read_cases
from rl_train_slime.rewards.harness.label_checks import Form, blaming_the_label, checked_imports, form_of
from rl_train_slime.rewards.harness.label_forms import unwrapped
from rl_train_slime.rewards.harness.label_imports import imported_tests
from rl_train_slime.rewards.harness.label_skips import may_skip_every_test
from rl_train_slime.rewards.harness.names import TESTS_FILE, Uses
from rl_train_slime.rewards.harness.needs import needs_of
from rl_train_slime.rewards.harness.stdio import problem_of
from rl_train_slime.rewards.harness.tally import TOO_COSTLY, FaultyLabel

_FORM_OF_ENTRY = {"asserts": Form.SCRIPT, "cases": Form.CASES}
_MOST_PARSED_CHARACTERS = 1 << 20  # A tree takes a few hundred times the memory of its source.


class Reading(NamedTuple):
    fault: str = ""
    imports: tuple[str, ...] = ()
    """Statements that must work where the tests run."""
    one_process_because: str = ""


def read_label(label: str, entry: str) -> Reading | None:
    """Read it for a test reward with that entry. None if only the sandbox can, for its size, skips or imports."""
    form, source = _FORM_OF_ENTRY.get(entry) or form_of(label), unwrapped(label)
    try:
        with blaming_the_label(), warnings.catch_warnings(action="ignore"):  # About the tests' escape sequences.
            if form is Form.CASES:
                problem_of(read_cases(source))
                return Reading()
            return _read_tests(source, form) if len(source) <= _MOST_PARSED_CHARACTERS else None
    except FaultyLabel as fault:
        return Reading(str(fault))
    except MemoryError:  # The parser raises it for source that is nested too deeply.
        return Reading(TOO_COSTLY)


def _read_tests(source: str, form: Form) -> Reading | None:
    if form is Form.SCRIPT:
        script = AssertScript(source)
        source, tree = script.source, script.tree
    else:
        tree = ast.parse(source)
    compile(source, TESTS_FILE, "exec", dont_inherit=True)  # The parser lets `return` outside a function through.
    imports, nodes = checked_imports(tree, source, form), list(ast.walk(tree))
    if may_skip_every_test(tree, source) or imported_tests(tree):
        return None
    needs = needs_of(nodes, Uses(source, nodes).expected("").wanted)
    return Reading("", tuple(imports), needs.one_process_because)
