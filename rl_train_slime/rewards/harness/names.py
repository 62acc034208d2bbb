"""Which global names a piece of source uses, and which of them the tests expect from the answer."""

import ast
import builtins
import re
import symtable
from dataclasses import dataclass

SOLUTION = "solution"
_BUILTINS = frozenset(vars(builtins))


@dataclass(frozen=True)
class Globals:
    read: frozenset[str]
    assigned: frozenset[str]
    """By `def`, `class` or an assignment."""
    imported: frozenset[str]

    @property
    def bound(self) -> frozenset[str]:
        return self.assigned | self.imported


def globals_of(source: str) -> Globals:
    module = symtable.symtable(source, "<source>", "exec")
    read = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_referenced()}
    scopes = module.get_children()
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        read |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return Globals(
        read=frozenset(read),
        assigned=frozenset(symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned()),
        imported=frozenset(symbol.get_name() for symbol in module.get_symbols() if symbol.is_imported()),
    )


@dataclass(frozen=True)
class Expected:
    lent: frozenset[str]
    """Names that the tests use without importing them. The answer's values are put in their namespace."""
    wanted: frozenset[str]
    """Every name that the tests look for in the answer."""


def expected_by(source: str, tree: ast.Module, prompt: str) -> Expected:
    used = globals_of(source)
    read = {name for name in used.read if not name.startswith("__")}
    named = _taken_from_solution(tree)
    free = read - used.bound - _BUILTINS
    # A builtin keeps its meaning, unless the problem asks for that name or the tests call nothing else.
    asked = {name for name in read & _BUILTINS if _asks_for(prompt, name) or not (free or named)}
    # A name that the tests bind is lent too: they may read it first, as in `solve = Solution().solve`.
    return Expected(lent=frozenset((read - _BUILTINS) | asked), wanted=frozenset(free | named | asked))


def _asks_for(prompt: str, name: str) -> bool:
    return bool(re.search(rf"\b(?:def|class|named|called|an? (?:Python )?function)\s+[`'\"*]*{name}[`'\"*(:]", prompt))


def _taken_from_solution(tree: ast.Module) -> set[str]:
    nodes = list(ast.walk(tree))
    imports = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    aliases = {alias.asname or alias.name for alias in imports if alias.name == SOLUTION}
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == SOLUTION:
            names |= {alias.name for alias in node.names} - {"*"}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in aliases:
            names.add(node.attr)
    return names
