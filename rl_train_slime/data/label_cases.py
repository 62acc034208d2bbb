"""Read the inputs and results that a label spells out, whatever its format. Nothing is run."""

import ast
import builtins
import contextlib
import warnings
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rl_train_slime.rewards.code.splitting.base import Check, Example
from rl_train_slime.rewards.code.splitting.examples import PromptExamples
from rl_train_slime.rewards.code.splitting.python_label import PythonLabel
from rl_train_slime.rewards.code.splitting.statements import compared, is_literal
from rl_train_slime.rewards.code.syntax import PARSE_ERRORS
from rl_train_slime.rewards.contest.label import ContestLabel
from rl_train_slime.sandbox.harness.label_formats import (
    Cases,
    looks_like_cases,
    may_name_a_function,
    parse_arguments,
    parse_cases,
    parse_value,
    unwrap_label,
)
from rl_train_slime.sandbox.harness.pytest_outline import last_name

TOLERANCE = 1e-3
"""How far a number may be from the result of an exact case, relatively or absolutely."""
_MAX_CASE_CHARACTERS = 4000  # No prompt shows a longer case, and no model copies one.
_MAX_CASES = 1000


@dataclass(frozen=True)
class Case:
    """A test whose result is a literal. A program has one argument, its stdin, and its stdout for a result."""

    arguments: tuple[Any, ...] | None
    """None unless they are all literals."""
    result: Any
    check: Check
    function: str = ""
    """The function or method whose result it is, if the test names one."""
    is_exact: bool = True
    """Whether no other result can pass, as one may with a checker, or with `sorted(...)` around the call."""


@dataclass(frozen=True)
class LabelCases:
    cases: Sequence[Case] = ()
    """Only the short ones."""
    is_program: bool = False
    """Whether the solution reads stdin, and is not called."""
    is_interactive: bool = False
    has_input: bool = True
    """False if every test is known to give the solution nothing."""
    names: Set[str] = frozenset()
    """What the tests take from the solution."""


def read_cases(label: str) -> LabelCases:
    """Return a label's cases. It has none if it cannot be read, which the grader reports."""
    with contextlib.suppress(*PARSE_ERRORS), warnings.catch_warnings(action="ignore"):  # About escape sequences.
        if not looks_like_cases(source := unwrap_label(label)):
            return _read_tests(PythonLabel(label))
        calls = parse_cases(source) if may_name_a_function(source) else None
        if calls and calls.function:
            has_input = any(given != [] for given in calls.inputs)
            return LabelCases(list(islice(_calls(calls), _MAX_CASES)), has_input=has_input, names={calls.function})
        contest = ContestLabel.parse(source)
        is_interactive = bool(contest.interactor)
        cases = [] if is_interactive else list(islice(_runs(contest), _MAX_CASES))
        has_input = is_interactive or any(text and not text.isspace() for text in contest.inputs)
        return LabelCases(cases, True, is_interactive, has_input)
    return LabelCases()


def examples_in(prompt: str) -> PromptExamples:
    """Return a prompt's examples, or none if one of its asserts is nested too deeply to read."""
    try:
        return PromptExamples(prompt)
    except PARSE_ERRORS:
        return PromptExamples("")


def _runs(label: ContestLabel) -> Iterator[Case]:
    is_compared = not label.checker and max(label.absolute_tolerance or 0, label.relative_tolerance or 0) <= TOLERANCE
    for number, (given, expected) in enumerate(zip(label.inputs, label.outputs, strict=True)):
        if len(given) + len(expected) <= _MAX_CASE_CHARACTERS:
            check = Check(frozenset(), Example(given, expected), is_shown=number < label.examples)
            yield Case((given,), expected, check, "", is_compared)


def _calls(label: Cases) -> Iterator[Case]:
    """Yield the calls as the harness reads them."""
    inputs, outputs = label.inputs, label.outputs
    if all(isinstance(each, str) for each in (*inputs, *outputs)):
        with contextlib.suppress(ValueError):  # Then they are only strings.
            inputs, outputs = list(map(parse_arguments, inputs)), list(map(parse_value, outputs))
    elif label.may_wrap_outputs and all(isinstance(each, list) and len(each) == 1 for each in outputs):
        outputs = [each[0] for each in outputs]
    for given, result in zip(inputs, outputs, strict=True):
        arguments = tuple(given) if isinstance(given, list | tuple) else (given,)
        with contextlib.suppress(ValueError):  # An integer with too many digits to print.
            example = Example(", ".join(map(repr, arguments)), repr(result))
            if sum(map(len, example)) <= _MAX_CASE_CHARACTERS:
                yield Case(arguments, result, Check(frozenset(), example), label.function or "")


def _read_tests(label: PythonLabel) -> LabelCases:
    cases = []
    for check in label.checks[:_MAX_CASES]:
        if check.example and sum(map(len, check.example)) <= _MAX_CASE_CHARACTERS:
            with contextlib.suppress(*PARSE_ERRORS):  # Its result is no literal.
                function, is_exact = _tested_function(check.source, label.solution_names)
                expected = ast.parse(check.example.expected, mode="eval").body
                if isinstance(expected, ast.Call) and last_name(expected) == "approx" and expected.args:
                    is_exact &= len(expected.args) == 1 and not expected.keywords
                    expected = expected.args[0]
                plain = check._replace(example=check.example._replace(expected=ast.unparse(expected)))
                given = _arguments(check.example.given)
                cases.append(Case(given, ast.literal_eval(expected), plain, function, is_exact))
    # An object has its input from its constructor, and a helper may hide its own.
    is_bare = all(case.arguments == () and case.function in label.solution_names for case in cases)
    return LabelCases(
        cases, has_input=not (is_bare and 0 < len(cases) == len(label.checks)), names=label.solution_names
    )


def _arguments(given: str) -> tuple[Any, ...] | None:
    with contextlib.suppress(*PARSE_ERRORS):
        return tuple(ast.literal_eval(f"[{given}]"))
    return None


def _tested_function(assertion: str, solution_names: Set[str]) -> tuple[str, bool]:
    """Return the name that an assert calls, if any, and whether it compares the whole of the result."""
    sides = compared(ast.parse(assertion).body[0]) if assertion else None
    actual = next((side for side in sides or () if not is_literal(side)), None)
    if not isinstance(actual, ast.Call):
        return "", isinstance(actual, ast.Name)
    name = last_name(actual)
    calls = [last_name(node) for node in ast.walk(actual) if isinstance(node, ast.Call)]
    is_method = isinstance(actual.func, ast.Attribute) and not any(isinstance(each, ast.Call) for each in actual.args)
    if name in solution_names or is_method:
        return name, True
    # Such as `candidate(1)`, or else `sorted(f(1))`.
    is_alias = len(calls) == 1 and not hasattr(builtins, name)
    return next((each for each in calls if each in solution_names), ""), is_alias
