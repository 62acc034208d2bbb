"""Tells a skip that the tests decide alone, which counts neither way, from one that the answer could have caused."""

import ast
import re
import traceback
import unittest
from collections.abc import Iterable, Sequence, Set

from rl_train_slime.rewards.harness.names import ANSWERS_FILES, SOLUTION, TESTS_FILE

_SKIPPING = re.compile("skip|xfail|expectedFailure", re.IGNORECASE)
_CONDITIONAL = re.compile("(?:skipif|skipUnless|xfail)$", re.IGNORECASE)
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_JUMPS = (ast.Return, ast.Continue, ast.Break)


class Skips:
    """Follows the answer's names through the tests' source, to find the lines that run or not as the answer chooses."""

    def __init__(self, source: str, body: Sequence[ast.stmt], answers_names: Set[str]) -> None:
        self._are_possible = bool(_SKIPPING.search(source))
        self._steered_lines: set[int] = set()
        self._derived = {*answers_names, SOLUTION} - {"pytest", "unittest"}
        """Global names and attributes whose values may depend on the answer."""
        for _ in range(2 if self._are_possible else 0):  # A function may use what is defined below it.
            self._follow(body, self._derived, is_steered=False)

    def is_the_tests_own(self, skip: BaseException) -> bool:
        """pytest raises a skip of its own while it handles unittest's."""
        errors = [skip, *([skip.__context__] if isinstance(skip.__context__, unittest.SkipTest) else [])]
        frames = [place for error in errors for place in traceback.walk_tb(error.__traceback__)]
        return self._are_possible and not any(
            file in ANSWERS_FILES or (file == TESTS_FILE and line in self._steered_lines)
            for frame, line in frames
            for file in [frame.f_code.co_filename]
        )

    def are_steered(self, decorators: Sequence[ast.expr]) -> bool:
        """Whether the answer has a say in a mark that skips. Its condition may be a string of code."""
        for call in (node for each in decorators for node in ast.walk(each) if isinstance(node, ast.Call)):
            if self._are_possible and _CONDITIONAL.search(ast.unparse(call.func)):
                conditions = [*call.args[:1], *(word.value for word in call.keywords if word.arg == "condition")]
                if not self._derived.isdisjoint(re.findall(r"\w+", " ".join(map(ast.unparse, conditions)))):
                    return True
        return False

    def _follow(self, body: Sequence[ast.AST], derived: set[str], *, is_steered: bool) -> bool:
        """Return whether the answer chooses if the code after this block runs."""
        has_jump = False
        for node in body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._follow(node.body, derived | self._derived, is_steered=False)
                if not node.name.startswith("test") and _words(ast.walk(node)) & derived:
                    derived.add(node.name)
            elif isinstance(node, ast.ClassDef):
                self._follow(node.body, derived, is_steered=False)
                if any(self.are_steered(getattr(each, "decorator_list", ())) for each in (node, *node.body)):
                    derived.add(node.name)
            elif isinstance(node, ast.ImportFrom | ast.Import):
                if is_steered or SOLUTION in _words(ast.walk(node)):
                    derived.update(alias.asname or alias.name for alias in node.names)
            else:
                has_jump |= self._follow_statement(node, derived, is_steered=is_steered or has_jump)
        return has_jump

    def _follow_statement(self, node: ast.AST, derived: set[str], *, is_steered: bool) -> bool:
        parts = list(ast.iter_child_nodes(node))
        blocks = [part for part in parts if isinstance(part, _BLOCKS)]
        head = [inner for part in parts if part not in blocks for inner in ast.walk(part)]
        # Any line of a `try` may choose which handler runs.
        is_steered |= not derived.isdisjoint(_words(ast.walk(node) if isinstance(node, ast.Try) else head))
        if is_steered:
            self._steered_lines.update(each.lineno for each in (node, *head) if isinstance(each, ast.stmt | ast.expr))
            changed = [target for each in head for target in _changed_by(each)]
            derived |= _words(changed)
            self._derived |= _words(each for each in changed if isinstance(each, ast.Attribute))
        return self._follow(blocks, derived, is_steered=is_steered) or (is_steered and isinstance(node, _JUMPS))


def _words(nodes: Iterable[ast.AST]) -> set[str]:
    words = set()
    for node in nodes:
        match node:
            case ast.Name(word) | ast.Attribute(attr=word) | ast.alias(word) | ast.ImportFrom(str(word)):
                words.add(word)
    return words


def _changed_by(node: ast.AST) -> Sequence[ast.AST]:
    """Return what it assigns to, or passes to a call that may change it in place."""
    match node:
        case ast.Call(args=arguments):
            return arguments
        case ast.Subscript(value=container, ctx=ast.Store()):
            return [container]
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return [node]
    return []
