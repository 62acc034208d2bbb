"""Runs a label that is a script of asserts, or a JSON list of them."""

import ast
import json
import textwrap
from functools import partial
from types import ModuleType

from rl_train_slime.rewards.harness.trial import Tally, compile_tests, describe, run_trial
from rl_train_slime.sandbox import Serve

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def start(serve: Serve) -> None:
    serve(partial(run_trial, AssertScript))


class AssertScript:
    """Each top-level statement that can fail an assert is one test. The others prepare for them."""

    module_name = "__main__"

    def __init__(self, label: str) -> None:
        self.source = _with_calls_to_uncalled_tests(_script(label))
        self.tree = ast.parse(self.source)
        checkers = _checkers(self.tree)
        is_test = [not isinstance(node, _DEFINITIONS) and _checks(node, checkers) for node in self.tree.body]
        self.total = sum(is_test)
        if not self.total:
            raise ValueError("it runs no assert")
        # Compiling rewrites the statements, so it gets a tree of its own.
        self._steps = [
            (node.lineno, counts, compile_tests([node]))
            for node, counts in zip(ast.parse(self.source).body, is_test, strict=True)
        ]

    def run(self, tests: ModuleType, solution: ModuleType) -> Tally:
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


def _with_calls_to_uncalled_tests(script: str) -> str:
    """Defining `test_x` proves nothing, so call it unless the script does."""
    tree = ast.parse(script)
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    tests = [node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name.startswith("test")]
    return "\n".join([script, *(f"{name}()" for name in tests if name not in mentioned)])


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
