"""Tests that are Python source: gives them the answer's names, and runs them apart from it where they allow."""

import ast
import builtins
import importlib
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any, Protocol

from rl_train_slime.rewards.harness import guest
from rl_train_slime.rewards.harness.comparisons import Rewriter, Shield
from rl_train_slime.rewards.harness.names import SOLUTION, Expected, Uses
from rl_train_slime.rewards.harness.needs import MODULE_ALIASES, SEPARABLE_MODULES, needs_of
from rl_train_slime.rewards.harness.program import Program, choose_program
from rl_train_slime.rewards.harness.remote_answer import RemoteAnswer, with_remote_answer
from rl_train_slime.rewards.harness.tally import Tally, describe
from rl_train_slime.sandbox import Host

TESTS_FILE = "test_solution.py"
# Tests often rely on the answer to import these. They get the real ones, since these decide comparisons.
_JUDGING = {
    **{name: name for name in ("pytest", "unittest", "math", "numpy")},
    **{"np": "numpy", "approx": "pytest", "isclose": "math", "allclose": "numpy", "array_equal": "numpy"},
}

Compile = Callable[[list[ast.stmt]], CodeType]


class Suite(Protocol):
    """One form of Python tests."""

    module_name: str
    source: str
    tree: ast.Module
    total: int

    def compile(self, compile_statements: Compile, answers_names: frozenset[str]) -> None:
        """Called once, after which `tree` is spent."""

    def run(self, tests: ModuleType, answers_values: list[Any]) -> Tally: ...


class _FixedPath(list[str]):
    """Tests often add their folder to the path, and would then import whatever the answer had written there."""

    def insert(self, *_: Any) -> None:
        pass

    append = extend = insert


class PythonTests:
    def __init__(self, suite: Suite) -> None:
        self._suite, self.total = suite, suite.total
        nodes = list(ast.walk(suite.tree))
        self._uses = Uses(suite.source, nodes)
        answers_names = self._uses.expected("").wanted
        self._needs = needs_of(nodes, answers_names)
        reason = self._needs.one_process_because
        self.note = f"the tests ran in one process with the answer, because they {reason}" if reason else ""
        _drop_star_imports(nodes)
        suite.compile(self._compile, answers_names)

    def grade(self, prompt: str, blocks: list[str], host: Host) -> Tally:
        if not self._needs.leave_no_trace:
            host.retire()
        expected = self._uses.expected(prompt)
        program = choose_program(blocks, expected.wanted)
        if self._needs.one_process_because:
            return self._grade_in_this_process(program, expected)
        names = sorted(expected.lent | expected.wanted | ({SOLUTION} if self._uses.holds_module else set()))
        return with_remote_answer(
            lambda answer: self._run_beside(answer, expected),
            program,
            names,
            host,
            total=self.total,
            habits=self._needs.habits,
        )

    def _compile(self, statements: list[ast.stmt]) -> CodeType:
        module = ast.Module(statements, [])
        if self._needs.one_process_because:
            module = ast.fix_missing_locations(Rewriter().visit(module))
        return compile(module, TESTS_FILE, "exec", dont_inherit=True)

    def _run_beside(self, answer: RemoteAnswer, expected: Expected) -> Tally:
        values = {name: _real_if_judging(name, value, expected) for name, value in answer.values.items()}
        sys.modules[SOLUTION] = _module_for(answer, values, self._uses.holds_module, expected)
        kept = sys.stdout, sys.stderr, sys.path
        sys.path = _FixedPath(sys.path)
        try:
            return self._suite.run(self._tests_module(dict(vars(builtins)), values, expected), list(values.values()))
        finally:
            sys.stdout, sys.stderr, sys.path = kept
            for name in (SOLUTION, self._suite.module_name):
                sys.modules.pop(name, None)

    def _grade_in_this_process(self, program: Program, expected: Expected) -> Tally:
        own_builtins = dict(vars(builtins))  # Taken before the answer can change them.
        shield = Shield(self._suite.module_name, tests_use_any="ANY" in self._suite.source)
        try:
            space = vars(_load_here(program))
        except MemoryError:
            raise
        except BaseException as error:
            return Tally(0, self.total, f"the answer did not load: {describe(error)}")
        finally:
            vars(builtins).update(own_builtins)  # The test runner relies on them too.
        values = {name: _real_if_judging(name, space[name], expected) for name in expected.lent if name in space}
        tests = self._tests_module(own_builtins | {Rewriter.NAME: shield}, values, expected)
        return self._suite.run(tests, list(space.values()))

    def _tests_module(self, own_builtins: dict[str, Any], values: Mapping[str, Any], expected: Expected) -> ModuleType:
        """The answer's names go among the builtins, where no test runner looks for tests or fixtures."""
        module = sys.modules[self._suite.module_name] = ModuleType(self._suite.module_name)
        lent = {name: value for name, value in values.items() if name in expected.lent}
        vars(module).update(__file__=TESTS_FILE, __builtins__=own_builtins | lent)
        return module


def _drop_star_imports(nodes: list[ast.AST]) -> None:
    """They would bring the answer's own builtins and tests. The names that matter are lent instead."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == SOLUTION and node.names[0].name == "*":
            node.module, node.names[0].name, node.names[0].asname = "sys", "version", "__unused__"


def _real_if_judging(name: str, value: Any, expected: Expected) -> Any:
    if name in _JUDGING and name not in expected.asked_for:
        module = importlib.import_module(_JUDGING[name])
        return module if MODULE_ALIASES.get(name, name) == module.__name__ else getattr(module, name)
    if name in SEPARABLE_MODULES and isinstance(value, ModuleType):
        return importlib.import_module(name)
    return value


def _module_for(answer: RemoteAnswer, values: dict[str, Any], is_live: bool, expected: Expected) -> ModuleType:
    """Tests that hold the module itself see its names change, and can change them."""

    class Solution(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return _real_if_judging(name, answer.get(name), expected)

        def __setattr__(self, name: str, value: Any) -> None:
            answer.set(name, value)

    if is_live:
        return Solution(SOLUTION)
    module = ModuleType(SOLUTION)
    vars(module).update({name: value for name, value in values.items() if name in expected.wanted})
    return module


def _load_here(program: Program) -> ModuleType:
    sys.path.append(os.getcwd())  # noqa: PTH109
    module = guest.new_module(SOLUTION)
    for file, source in program.files().items():
        linecache.cache[file] = (len(source), None, f"{source}\n".splitlines(keepends=True), file)  # For inspect.
    for code in program.compile():
        exec(code, vars(module))
    return module
