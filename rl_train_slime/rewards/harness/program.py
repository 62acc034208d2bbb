"""Chooses one program from an answer's code blocks, from their text alone: candidates are never tried out.

Parsing untrusted text can take long or crash, which is why this happens in the sandbox.
"""

import ast
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from types import CodeType

from rl_train_slime.rewards.harness.names import ANSWERS_FILES, Globals, globals_of

UNPARSABLE = (SyntaxError, ValueError, RecursionError)
_DEFINITION = re.compile(r"^(?:async +def|def|class) +(\w+)", re.MULTILINE)
_READING = re.compile(r"\binput\s*\(|\bstdin\b|\b(?:open|read)\(\s*0")
_FEEDING = re.compile(r"\bstdin *= *(?:io\.)?StringIO\(\s*['\"]")  # A demo that brings its own input.
_STUB_LINE = re.compile(r"(?:(?:async +)?def [^#]*\)[^#]*:)?\s*(?:\.\.\.|pass)?\s*(?:#.*)?")
_PRINTING = re.compile(r"\bprint\s*\(|\bstdout\b")


@dataclass(frozen=True)
class Program:
    support: str
    """The imports and helpers that `main` needs from earlier blocks."""
    main: str

    def files(self) -> dict[str, str]:
        return {file: source for file, source in zip(ANSWERS_FILES, (self.support, self.main), strict=True) if source}

    def compile(self) -> list[CodeType]:
        return [compile(source, file, "exec", dont_inherit=True) for file, source in self.files().items()]


@dataclass(frozen=True)
class _Statement:
    source: str
    names: Globals
    changes: frozenset[str]
    """Names whose objects it alters, such as a table that a loop fills."""
    always_needed: bool


def choose_program(blocks: Sequence[str], wanted: Set[str]) -> Program:
    """The last block that defines one of the `wanted` names, with what it needs from earlier blocks."""
    if len(blocks) == 1:
        return Program("", blocks[0])
    blocks = _without_quotations(blocks)
    names = [_globals_if_parsable(block) for block in blocks]
    # A later demo may assign to a wanted name, so a real definition goes first.
    defining = [index for index, block in enumerate(blocks) if wanted & set(_DEFINITION.findall(block))]
    assigning = [index for index in range(len(blocks)) if wanted & names[index].assigned]
    with_functions = [index for index, block in enumerate(blocks) if _DEFINITION.search(block)]
    chosen = (defining or assigning or with_functions or [len(blocks) - 1])[-1]
    missing = (names[chosen].read | wanted) - names[chosen].bound
    # A helper may also follow the function that uses it, but an earlier block's goes first.
    later = [block for block in blocks[chosen + 1 :] if _only_defines(block)]
    return Program(_support([*later, *blocks[:chosen]], set(missing)), blocks[chosen])


def choose_script(blocks: Sequence[str]) -> Program:
    """The last block that reads input and prints, with what it needs from earlier blocks."""
    if len(blocks) == 1:
        return Program("", blocks[0])
    # An explanation may quote a line of the program, and a line can be a program by itself.
    blocks = _without_quotations([each for index, each in enumerate(blocks) if not _is_line_of(each, blocks[:index])])
    reading = [index for index, block in enumerate(blocks) if _READING.search(block) and not _FEEDING.search(block)]
    printing = [index for index, block in enumerate(blocks) if _PRINTING.search(block)]
    chosen = ([index for index in reading if index in printing] or printing or reading or [len(blocks) - 1])[-1]
    # A block that only defines the program may be followed by one that starts it.
    if chosen + 1 < len(blocks) and _only_defines(blocks[chosen]) and _starts(blocks[chosen + 1], blocks[chosen]):
        chosen += 1
    names = _globals_if_parsable(blocks[chosen])
    return Program(_support(blocks[:chosen], set(names.read - names.bound)), blocks[chosen])


def _only_defines(block: str) -> bool:
    try:
        statements = ast.parse(block).body
    except UNPARSABLE:
        return False
    return not any(
        isinstance(node, ast.Expr | ast.If | ast.For | ast.While | ast.With | ast.Try) for node in statements
    )


def _starts(block: str, program: str) -> bool:
    return bool(_globals_if_parsable(block).read & set(_DEFINITION.findall(program)))


def _is_line_of(block: str, earlier: Sequence[str]) -> bool:
    return "\n" not in block and any(block.strip() in other and "\n" in other for other in earlier)


def _without_quotations(blocks: Sequence[str]) -> list[str]:
    return [block for index, block in enumerate(blocks) if not _is_quotation(block, blocks[:index])]


def _is_quotation(block: str, earlier: Sequence[str]) -> bool:
    """An explanation may show a fragment of the code again, such as the `def` line alone or the first few lines."""
    if all(map(_STUB_LINE.fullmatch, block.split("\n"))):
        return any(set(_DEFINITION.findall(block)) <= set(_DEFINITION.findall(other)) for other in earlier)
    sources = [other for other in earlier if block.strip() in other]
    return any(not _statements(block) or ("return" in other and "return" not in block) for other in sources)


def _globals_if_parsable(block: str) -> Globals:
    try:
        return globals_of(block)
    except UNPARSABLE:
        return Globals(frozenset(), frozenset(), frozenset())


def _support(blocks: Sequence[str], missing: set[str]) -> str:
    """Each missing name comes from the latest block that binds it, and may bring further names with it."""
    parsed = [_statements(block) for block in blocks]
    needed = {(b, s) for b, block in enumerate(parsed) for s, statement in enumerate(block) if statement.always_needed}
    missing |= {name for b, s in needed for name in parsed[b][s].names.read}
    seen = set(missing)
    while missing:
        name = missing.pop()
        binding = [b for b, block in enumerate(parsed) if any(name in statement.names.bound for statement in block)]
        for b in binding[-1:]:
            for s, statement in enumerate(parsed[b]):
                if name in statement.names.bound | statement.changes:
                    needed.add((b, s))
                    missing |= statement.names.read - seen
                    seen |= statement.names.read
    sources = [parsed[b][s].source for b, s in sorted(needed)]
    return "\n".join(sorted(sources, key=lambda source: not source.startswith("from __future__")))


def _statements(block: str) -> list[_Statement]:
    try:
        return [_describe(node) for node in ast.parse(block).body if not _is_main_guard(node)]
    except UNPARSABLE:
        return []


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _describe(node: ast.stmt) -> _Statement:
    source = ast.unparse(node)
    always = isinstance(node, ast.ImportFrom) and (node.module == "__future__" or node.names[0].name == "*")
    always = always or source.startswith("sys.setrecursionlimit(")
    return _Statement(source, globals_of(source), _changed_by(node), always)


def _changed_by(statement: ast.stmt) -> frozenset[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return frozenset()
    changed: set[str] = set()
    for node in ast.walk(statement):
        match node:
            case (
                ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id=name), ctx=ast.Store())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
            ):
                changed.add(name)
    return frozenset(changed)
