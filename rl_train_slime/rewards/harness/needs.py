"""What a label's tests need, judged from their source alone: the answer has no say in it."""

import ast
import sys
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import TypeGuard

from rl_train_slime.rewards.crossing.referee import Habits
from rl_train_slime.rewards.crossing.surroundings import SETTING_BEHIND
from rl_train_slime.rewards.harness.names import SOLUTION


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRACELESS_MODULES = _words(
    "__future__ abc array base64 binascii bisect calendar cmath collections contextlib copy dataclasses datetime enum "
    "fractions functools hashlib heapq hmac io ipaddress itertools json keyword math numbers numpy operator pprint "
    f"pytest random re secrets {SOLUTION} statistics string struct sys textwrap time timeit types typing unicodedata "
    "unittest urllib uuid zlib zoneinfo codecs colorsys difflib fnmatch html shlex"
)
_SEPARABLE_MODULES = _TRACELESS_MODULES | _words(
    "csv decimal glob gzip os pathlib shutil stat tarfile tempfile zipfile"
)
"""Their values cross, and tests do not use them to change or examine the process. Any other module may be."""

MODULE_ALIASES = {
    "np": "numpy",
    "pd": "pandas",
    "plt": "matplotlib",
    "nx": "networkx",
    "tf": "tensorflow",
    "ET": "xml",
}
UNIMPORTED_MODULES = sys.stdlib_module_names | _words("numpy pytest pandas torch scipy sympy requests")
_FIXTURES_THAT_REACH_IN = _words("monkeypatch mocker caplog recwarn")
_METHODS_THAT_REACH_IN = _words("assertWarns assertWarnsRegex assertLogs assertNoLogs")
_MEMBERS_THAT_REACH_IN = _words(
    "patch MonkeyPatch create_autospec warns deprecated_call importorskip errstate seterr stdin argv modules "
    "set_int_max_str_digits settrace setprofile getsizeof getrefcount getcontext setcontext localcontext putenv umask "
    "tzset process_time shares_memory may_share_memory asdict astuple is_dataclass fields get_type_hints"
)
_SEPARABLE_MEMBERS = _words("ast.literal_eval inspect.isgenerator inspect.isclass inspect.isfunction")
_HARMLESS_IN_SYS = _words("stdout stderr __stdout__ __stderr__ maxsize float_info version_info platform")
_FORWARDED_STREAMS = ("sys.stdout", "sys.stderr")
_LEAVING_A_TRACE = _words(
    "open eval exec compile setattr delattr tmp_path tmpdir tmp_path_factory tmpdir_factory capfd request pytestconfig"
)


@dataclass(frozen=True)
class Needs:
    one_process_because: str
    """Empty if the answer can run in a process of its own."""
    leave_no_trace: bool
    """They change nothing outside their own module, so their process may go on to other answers and labels."""
    habits: Habits
    borrowed_modules: dict[str, str]
    """Names that they use as modules and expect from the answer, with each module's own name."""


def needs_of(nodes: Sequence[ast.AST], answers_names: Set[str]) -> Needs:
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    paths = library_paths(nodes, answers_names)
    reason = next(_reasons_for_one_process(nodes, names, paths, answers_names), "")
    habits = Habits(
        compares_identity="id" in names or any(map(_compares_identity, nodes)),
        expects_stop_iteration="StopIteration" in names,
        expects_memory_error="MemoryError" in names,
        settings=tuple({SETTING_BEHIND[path] for path in paths.values() if path in SETTING_BEHIND}),
        lines_before_a_check=frozenset(line for node in nodes for line in _lines_before_a_check(node)),
    )
    leaves_trace = not names.isdisjoint(_LEAVING_A_TRACE) or any(map(_may_leave_a_trace, paths.values()))
    borrowed = {
        node.id: path
        for node, path in paths.items()
        if isinstance(node, ast.Name) and node.id in answers_names and path in _SEPARABLE_MODULES - {SOLUTION}
    }
    return Needs(reason, not (reason or leaves_trace or habits.settings), habits, borrowed)


def _may_leave_a_trace(path: str) -> bool:
    module, *members = path.split(".")
    if module == "sys":
        return bool(members) and members[0] not in _HARMLESS_IN_SYS
    is_setter = module != SOLUTION and any(member.startswith(("set", "register", "_")) for member in members)
    return is_setter or module not in _TRACELESS_MODULES


def library_paths(nodes: Sequence[ast.AST], answers_names: Set[str]) -> dict[ast.AST, str]:
    """The full name of each expression that leads into a module, such as `numpy.random.seed` for `np.random.seed`."""
    imported: dict[str, str] = {}
    paths: dict[ast.AST, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            if node.names[0].name == "*":
                paths[node] = str(node.module)
    for node in reversed(nodes):  # Inner expressions come first.
        if isinstance(node, ast.Name) and node.id in imported:
            paths[node] = imported[node.id]
        elif isinstance(node, ast.Name) and node.id == "patch" and node.id in answers_names and _patches(nodes):
            paths[node] = "unittest.mock.patch"
        elif isinstance(node, ast.Attribute):
            if isinstance(base := node.value, ast.Name) and base.id in answers_names:
                module = MODULE_ALIASES.get(base.id, base.id)  # The tests may count on the answer's import.
                if base.id in MODULE_ALIASES or module in UNIMPORTED_MODULES:
                    paths[base] = module
            if base in paths:
                paths[node] = f"{paths[base]}.{node.attr}"
    return paths


def _patches(nodes: Sequence[ast.AST]) -> bool:
    """Whether `patch` is used as the library's is, and so is not a function under test."""
    return any(isinstance(node, ast.withitem) and ast.unparse(node).startswith("patch") for node in nodes)


def _reasons_for_one_process(
    nodes: Sequence[ast.AST], names: Set[str], paths: dict[ast.AST, str], answers_names: Set[str]
) -> Iterator[str]:
    yield from (f"use {name}" for name in sorted(names & (_FIXTURES_THAT_REACH_IN | {"__builtins__", "__import__"})))
    redirections = {node.func for node in nodes if isinstance(node, ast.Call) and _patches_only_output(node)}
    excused = {part for node, path in paths.items() if path in _SEPARABLE_MEMBERS for part in ast.walk(node)}
    for node, path in paths.items():
        if node in excused:
            continue
        module, last = path.partition(".")[0], path.rpartition(".")[2]
        if module not in _SEPARABLE_MODULES:
            yield f"use {module}"
        elif module != SOLUTION and last in _MEMBERS_THAT_REACH_IN and node not in redirections:
            yield f"use {path}"
        elif module != SOLUTION and isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if path not in _FORWARDED_STREAMS:
                yield f"change {path}"
        elif path == "time.sleep" and _makes_callbacks(nodes, names):
            yield "wait for a callback"
    for node in nodes:
        match node:
            case ast.ClassDef(bases=bases, keywords=keywords):
                parts = [part for base in (*bases, *keywords) for part in ast.walk(base)]
                if any(_is_the_answers(part, paths, answers_names) for part in parts):
                    yield "derive a class from one of the answer's"
            case ast.Attribute(attr=name) if name in _METHODS_THAT_REACH_IN:
                yield f"use {name}"
            case ast.Delete(targets=[ast.Name(), *_]):
                yield "delete a name, which may be to finalise an object"


def _is_the_answers(node: ast.AST, paths: dict[ast.AST, str], answers_names: Set[str]) -> bool:
    return paths.get(node, "").startswith(SOLUTION) or (isinstance(node, ast.Name) and node.id in answers_names)


def _patches_only_output(call: ast.Call) -> bool:
    return bool(call.args) and isinstance(call.args[0], ast.Constant) and call.args[0].value in _FORWARDED_STREAMS


def _makes_callbacks(nodes: Sequence[ast.AST], names: Set[str]) -> bool:
    helpers = (node for node in nodes if isinstance(node, ast.FunctionDef) and not node.name.startswith("test"))
    return any(helpers) or any(isinstance(node, ast.Lambda) for node in nodes) or bool(names & {"Mock", "MagicMock"})


def _compares_identity(node: ast.AST) -> bool:
    match node:
        case ast.Compare(ops=[ast.Is() | ast.IsNot(), *_], comparators=[right, *_]):
            return not isinstance(right, ast.Constant)
        case ast.Attribute(attr="assertIs" | "assertIsNot"):
            return True
    return False


def _lines_before_a_check(node: ast.AST) -> range:
    if not isinstance(node, ast.With):
        return range(0)
    checks = [inner.end_lineno or 0 for inner in ast.walk(node) if _is_a_check(inner)]
    return range(node.lineno, max(checks, default=0) + 1)


def _is_a_check(node: ast.AST) -> TypeGuard[ast.Assert | ast.Attribute]:
    return isinstance(node, ast.Assert) or (isinstance(node, ast.Attribute) and node.attr.startswith("assert"))
