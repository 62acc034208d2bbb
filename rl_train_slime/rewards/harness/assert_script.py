"""Runs a label that is a script of asserts, or a JSON list of them."""

import ast
import json
import textwrap
from types import CodeType, ModuleType
from typing import Any

from rl_train_slime.rewards.harness.python_tests import Compile
from rl_train_slime.rewards.harness.tally import Tally, describe

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class AssertScript:
    """Each top-level statement that can fail an assert is one test. The others prepare for them."""

    module_name = "__main__"

    def __init__(self, label: str) -> None:
        self.source = _script(label)
        self.tree = ast.parse(self.source)
        if calls := _calls_to_uncalled_tests(self.tree):
            self.source = "\n".join([self.source, *calls])
            self.tree = ast.parse(self.source)
        checkers = _checkers(self.tree)
        self._is_test = [not isinstance(node, _DEFINITIONS) and _checks(node, checkers) for node in self.tree.body]
        self.total = sum(self._is_test)
        if not self.total:
            raise ValueError("it runs no assert")
        self._steps: list[tuple[int, bool, CodeType]] = []

    def compile(self, compile_statements: Compile, answers_names: frozenset[str]) -> None:
        for node, is_test in zip(self.tree.body, self._is_test, strict=True):
            self._steps.append((node.lineno, is_test, compile_statements([node])))

    def run(self, tests: ModuleType, answers_values: list[Any]) -> Tally:
        failures = []
        for line, is_test, code in self._steps:
            try:
                exec(code, vars(tests))
            except MemoryError:
                raise
            except BaseException as error:
                failures.append(f"line {line}: {describe(error)}")
                if not is_test:
                    return Tally(0, self.total, failures[0])
        return Tally(self.total - len(failures), self.total, failures[0] if failures else "")


def _script(label: str) -> str:
    try:
        entries = json.loads(label)
    except ValueError:
        return label
    if not isinstance(entries, list):
        raise TypeError("it is neither a script nor a list of asserts")
    return "\n".join(textwrap.dedent(entry).strip() for entry in entries)


def _calls_to_uncalled_tests(tree: ast.Module) -> list[str]:
    """Defining `test_x` proves nothing, so call it unless the script does."""
    tests = [node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name.startswith("test")]
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} if tests else set()
    return [f"{name}()" for name in tests if name not in mentioned]


def _checkers(tree: ast.Module) -> set[str]:
    """The script's functions that assert, themselves or through one another."""
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    found: set[str] = set()
    while more := {function.name for function in functions if _checks(function, found)} - found:
        found |= more
    return found


def _checks(statement: ast.stmt, checkers: set[str]) -> bool:
    for node in ast.walk(statement):
        match node:
            case ast.Assert() | ast.Raise():
                return True
            case ast.Call(func=ast.Name(id=name)) if name in checkers:
                return True
            case ast.Call(func=ast.Attribute(attr=name)) if name == "raises" or name.startswith("assert"):
                return True
    return False
