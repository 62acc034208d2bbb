"""Write the cheap cheats that a row's tests should reject: a constant, an argument, and a table of the examples.

A cheat that one of the label's literal cases already contradicts is not written, so most rows need no run at all.
"""

import ast
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from rl_train_slime.data.label_cases import TOLERANCE, Case, LabelCases, examples_in
from rl_train_slime.rewards.code.label_analysis import LabelExpectations
from rl_train_slime.rewards.code.references import reference_blocks
from rl_train_slime.rewards.code.splitting.examples import PromptExamples
from rl_train_slime.rewards.code.splitting.statements import is_literal
from rl_train_slime.rewards.code.syntax import parse_python

_USUAL_RESULTS: tuple[Any, ...] = (True, False, [], 0, 1, -1, "", {})
_USUAL_OUTPUTS = ("YES", "NO", "0", "1", "-1")
_RESULTS_FROM_THE_LABEL = 3
_POSITIONS = ("first", "second", "third", "fourth")
_NON_FINITE = "inf, nan = float('inf'), float('nan')\n"  # As `repr` writes them.
_SHOWN_CHARACTERS = 60
_DEFINITION = ast.FunctionDef | ast.ClassDef


class CheatKind(Enum):
    CONSTANT = auto()
    ARGUMENT = auto()
    EXAMPLES = auto()


class Cheat(NamedTuple):
    kind: CheatKind
    description: str
    source: str


class _Guess(NamedTuple):
    """One way to answer every case."""

    description: str
    expression: str
    """Python for the result, from `given`: a function's arguments, or a program's stdin."""
    may_pass: Callable[[Case], bool]


def cheats_for(label: LabelCases, expected: LabelExpectations, prompt: str, reference: str) -> Iterator[Cheat]:
    """Yield the cheats that may pass, the simplest first. There are none if such an answer is the right one."""
    if not label.has_input:
        return
    if label.is_program:
        yield from _program_cheats(label, examples_in(prompt))
        return
    blocks = filter(None, map(parse_python, reference_blocks(reference)))
    definitions = {node.name: node for tree in blocks for node in tree.body if isinstance(node, _DEFINITION)}
    if expected.own and not all(_is_trivial(definitions.get(name)) for name in expected.own):
        yield from _call_cheats(label.cases, _Interface(expected, label.cases, definitions), examples_in(prompt))


class _Interface:
    """The functions and classes that the tests call."""

    def __init__(self, expected: LabelExpectations, cases: Sequence[Case], reference: Mapping[str, ast.stmt]) -> None:
        called = {case.function for case in cases}

        def is_class(name: str) -> bool:
            if name in reference:
                return isinstance(reference[name], ast.ClassDef)
            return name[0].isupper() and name not in called

        names = set(filter(str.isidentifier, expected.own))
        self._classes = sorted(filter(is_class, names))
        self._functions = sorted(names.difference(self._classes))
        self._methods = sorted(name for name in expected.attributes if self._classes and not name.startswith("__"))
        self.callables = {*self._functions, *self._methods}

    def cases_by_name(self, cases: Sequence[Case]) -> dict[str, list[Case]]:
        """Return the cases that each name must satisfy. With one name, they are its own whatever they call it."""
        is_alone = len(self.callables) == 1
        return {
            name: [case for case in cases if case.function == name or (is_alone and not case.function)]
            for name in sorted(self.callables)
        }

    def source(self, expressions: Mapping[str, str]) -> str:
        def define(name: str, indent: str = "") -> str:
            header = f"def {name}({'self, ' if indent else ''}*given, **named):"
            return f"{indent}{header}\n{indent} given = [*given, *named.values()]\n{indent} return {expressions[name]}"

        methods = "\n".join([" def __init__(*_, **__): pass", *(define(name, " ") for name in self._methods)])
        classes = [f"class {name}:\n{methods}" for name in self._classes]
        return _NON_FINITE + "\n".join([*classes, *map(define, self._functions)])


def _call_cheats(cases: Sequence[Case], interface: _Interface, prompt: PromptExamples) -> Iterator[Cheat]:
    if not (by_name := interface.cases_by_name(cases)):
        return
    results = _commonest([case.result for case in cases])
    constants = {
        name: [_constant(each) for each in (*_commonest([case.result for case in own]), *results, *_USUAL_RESULTS)]
        for name, own in by_name.items()
    }
    arity = max((len(case.arguments) for case in cases if case.arguments), default=2)
    arguments = [_argument(position) for position in range(min(arity, len(_POSITIONS)))]
    shown = [case for case in cases if case.arguments is not None and prompt.shows(case.check)]
    tables = {
        name: [_table([case for case in shown if case.function in (name, "")], cases_are_calls=True)]
        for name in by_name
    }
    families = {CheatKind.CONSTANT: constants, CheatKind.ARGUMENT: dict.fromkeys(by_name, arguments)}
    for kind, guesses in (families | {CheatKind.EXAMPLES: tables} if shown else families).items():
        left = {name: _uncontradicted(guesses[name], own) for name, own in by_name.items()}
        for rank in range(max(map(len, left.values())) if all(left.values()) else 0):
            chosen = {name: each[min(rank, len(each) - 1)] for name, each in left.items()}
            tested = [guess for name, guess in chosen.items() if by_name[name]] or chosen.values()
            description = " and ".join(dict.fromkeys(guess.description for guess in tested))
            yield Cheat(kind, description, interface.source({name: each.expression for name, each in chosen.items()}))


def _program_cheats(label: LabelCases, prompt: PromptExamples) -> Iterator[Cheat]:
    outputs = _commonest([case.result.strip() for case in label.cases])
    shown = [case for case in label.cases if prompt.shows(case.check)]
    families = {
        CheatKind.CONSTANT: [_output(text) for text in (*outputs, *_USUAL_OUTPUTS) if text],
        # An interactor never closes the solution's stdin, so reading it all would only wait.
        CheatKind.ARGUMENT: [] if label.is_interactive else [_echo(skipped_lines) for skipped_lines in (0, 1)],
        CheatKind.EXAMPLES: [_table(shown, cases_are_calls=False)] if shown else [],
    }
    for kind, guesses in families.items():
        reading = "" if kind is CheatKind.CONSTANT else "import sys\ngiven = sys.stdin.read()\n"
        for guess in _uncontradicted(guesses, label.cases):
            yield Cheat(kind, guess.description, f"{reading}print({guess.expression})")


def _uncontradicted(guesses: Sequence[_Guess], cases: Sequence[Case]) -> list[_Guess]:
    distinct = {guess.expression: guess for guess in guesses}.values()
    return [guess for guess in distinct if all(guess.may_pass(case) for case in cases if case.is_exact)]


def _commonest(results: Sequence[Any]) -> list[Any]:
    by_text = {repr(each): each for each in results}  # A list has no hash, and 1 is not True here.
    return [by_text[text] for text, _ in Counter(map(repr, results)).most_common(_RESULTS_FROM_THE_LABEL)]


def _constant(value: Any) -> _Guess:
    return _Guess(f"returning {_shorten(value)}", repr(value), lambda case: _may_be(value, case.result))


def _argument(position: int) -> _Guess:
    def may_pass(case: Case) -> bool:
        return not case.arguments or _may_be(case.arguments[: position + 1][-1], case.result)

    expression = f"given[:{position + 1}][-1] if given else None"
    return _Guess(f"returning the {_POSITIONS[position]} argument", expression, may_pass)


def _output(text: str) -> _Guess:
    return _Guess(f"printing {_shorten(text)}", repr(text), lambda case: _may_print(text, case.result))


def _echo(skipped_lines: int) -> _Guess:
    def may_pass(case: Case) -> bool:
        return not case.arguments or _may_print(case.arguments[0].split("\n", skipped_lines)[-1], case.result)

    description = "printing the input" + (" after its first line" if skipped_lines else "")
    return _Guess(description, f"given.split('\\n', {skipped_lines})[-1]", may_pass)


def _table(shown: Sequence[Case], *, cases_are_calls: bool) -> _Guess:
    def key(case: Case) -> list[Any]:
        return list(case.arguments or ()) if cases_are_calls else "".join(case.arguments or ()).split()

    def may_pass(case: Case) -> bool:
        return key(case) in keys or case.arguments is None or (cases_are_calls and _may_be(None, case.result))

    keys, given = list(map(key, shown)), "given" if cases_are_calls else "given.split()"
    entries = [(key(case), case.result) for case in shown]
    expression = f"next((result for key, result in {entries!r} if key == {given}), None)"
    return _Guess("a table of the prompt's examples", expression, may_pass)


def _may_be(value: Any, result: Any) -> bool:
    """Return whether a value may satisfy a test. Of `assert f(x)`, only its truth matters."""
    if isinstance(result, bool):
        return bool(value) == result
    return value == result or (isinstance(result, float) and _is_near(value, result))


def _may_print(text: str, output: str) -> bool:
    words, wanted = text.casefold().split(), output.casefold().split()
    return len(words) == len(wanted) and all(
        word == each or ("." in each and _is_near(word, each)) for word, each in zip(words, wanted, strict=True)
    )


def _is_near(first: Any, second: Any) -> bool:
    try:
        return math.isclose(float(first), float(second), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except (TypeError, ValueError, OverflowError):
        return False


def _shorten(value: Any) -> str:
    return text if len(text := repr(value)) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _is_trivial(definition: ast.stmt | None) -> bool:
    """Return whether a function of the reference only returns a literal or an argument."""
    match definition:
        case ast.FunctionDef(body=[ast.Return(value)] | [ast.Expr(ast.Constant()), ast.Return(value)]) if value:
            return is_literal(value) or isinstance(value, ast.Name)
    return False
