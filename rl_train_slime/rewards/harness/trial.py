"""What every kind of test shares: prepare the tests, load the answer beside them, and report the tally."""

import ast
import builtins
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, Protocol

from rl_train_slime.rewards.harness.comparisons import Rewriter, Shield
from rl_train_slime.rewards.harness.names import SOLUTION, expected_by
from rl_train_slime.rewards.harness.program import UNPARSABLE, Program, choose_program
from rl_train_slime.sandbox import Send

TESTS_FILE = "test_solution.py"
_LONGEST_DETAIL = 300
# Tests often forget to import these, and must then get the real ones or nothing.
_JUDGING_MODULES = frozenset({"pytest", "unittest", "math", "np", "numpy"})


@dataclass(frozen=True)
class Tally:
    passed: int
    total: int
    detail: str = ""


class Suite(Protocol):
    """One label's tests. Making it runs neither them nor the answer."""

    module_name: str
    source: str
    tree: ast.Module
    total: int
    """Counted from the source, for when the tests never get to run."""

    def run(self, tests: ModuleType, solution: ModuleType) -> Tally: ...


def run_trial(make_suite: Callable[[str], Suite], job: dict[str, Any], send: Send) -> None:
    try:
        suite = make_suite(job["label"])
        expected = expected_by(suite.source, suite.tree, job["prompt"])
    except (*UNPARSABLE, TypeError) as error:
        send(vars(Tally(0, 0, f"the label is not a valid test: {describe(error)}")))
        return
    send(vars(Tally(0, suite.total)))
    tests = _tests_module(suite)
    try:
        solution = _load(choose_program(job["blocks"], expected.wanted))
    except MemoryError:
        raise
    except BaseException as error:
        send(vars(Tally(0, suite.total, f"the answer did not load: {describe(error)}")))
        return
    vars(tests).update({name: value for name, value in vars(solution).items() if _may_lend(name, value, expected.lent)})
    send(vars(suite.run(tests, solution)))


def compile_tests(statements: list[ast.stmt]) -> CodeType:
    module = _TestRewriter().visit(ast.Module(statements, []))
    return compile(ast.fix_missing_locations(module), TESTS_FILE, "exec", dont_inherit=True)


def describe(error: BaseException) -> str:
    message = str(error).partition("\n")[0]
    return (f"{type(error).__name__}: {message}" if message else type(error).__name__)[:_LONGEST_DETAIL]


class _TestRewriter(Rewriter):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        """A star import would bring the answer's own builtins and tests. The names that matter are lent instead."""
        imports_everything = node.module == SOLUTION and node.names[0].name == "*"
        return ast.copy_location(ast.Pass(), node) if imports_everything else node


def _tests_module(suite: Suite) -> ModuleType:
    """It has its own copy of the builtins, taken before the answer can change them."""
    module = sys.modules[suite.module_name] = ModuleType(suite.module_name)
    shield = Shield(suite.module_name, tests_use_any="ANY" in suite.source)
    vars(module).update(__file__=TESTS_FILE, __builtins__={**vars(builtins), Rewriter.NAME: shield})
    return module


def _load(program: Program) -> ModuleType:
    module = sys.modules[SOLUTION] = ModuleType(SOLUTION)
    module.__file__ = f"{SOLUTION}.py"
    shared = vars(builtins)
    original = dict(shared)
    try:
        for file, source in (("support.py", program.support), (module.__file__, program.main)):
            linecache.cache[file] = (len(source), None, f"{source}\n".splitlines(keepends=True), file)  # For inspect.
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    finally:
        shared.update(original)  # The test runner relies on them too.
    return module


def _may_lend(name: str, value: object, lent: frozenset[str]) -> bool:
    return name in lent and (name not in _JUDGING_MODULES or isinstance(value, ModuleType))
