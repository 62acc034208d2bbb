"""Find a name in the source of slime, Megatron or SGLang. Importing them needs a GPU's driver, which a build lacks."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from rl_train_slime.engines.slime.checkouts import megatron_home, slime_home

Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def defines(place: str) -> bool:
    """Whether `module` or `module:name.name` exists. Imports are followed, and base classes are not."""
    module, _, names = place.partition(":")
    return _module_defines(module, names.split(".") if names else [])


def _module_defines(module: str, names: list[str]) -> bool:
    if not (file := _source_of(module)):
        return False
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    try:
        return _scope_defines(ast.parse(file.read_bytes()), names, package)
    except (SyntaxError, RecursionError):  # The latter from a name that two modules import from each other.
        return False


def _source_of(module: str) -> Path | None:
    top, *parts = module.split(".")
    if top == "sglang":
        spec = importlib.util.find_spec(top)
        root = Path(spec.origin).parent if spec and spec.origin else None
    else:
        root = (megatron_home() if top == "megatron" else slime_home()) / top
    files = [root.joinpath(*parts).with_suffix(".py"), root.joinpath(*parts, "__init__.py")] if root else []
    return next(filter(Path.is_file, files), None)


def _scope_defines(scope: ast.AST, names: list[str], package: str) -> bool:
    if not names:
        return True
    first, *rest = names
    for node in _nodes_in(scope):
        if isinstance(node, Scope) and node.name == first:
            return _scope_defines(node, rest, package)
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) if name == first:
                return True
            case ast.ImportFrom(module=module, level=level, names=aliases):
                origin = importlib.util.resolve_name("." * level + (module or ""), package)
                for name in (alias.name for alias in aliases if (alias.asname or alias.name) == first):
                    return _module_defines(f"{origin}.{name}", rest) or _module_defines(origin, [name, *rest])
    return False


def _nodes_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Without those of the scopes inside it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, Scope):
            yield from _nodes_in(node)
