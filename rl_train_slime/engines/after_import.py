"""Patch modules as they load, so that a process which never imports one does not pay for it."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _PatchingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, patch: str) -> None:
        super().__init__(name, path)
        self.patch = patch

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        where, _, function = self.patch.partition(":")
        getattr(importlib.import_module(where), function)(module)


class AfterImport:
    """`patches` maps a module's name to the `module:function`, inside `package`, that is then called with it."""

    def __init__(self, package: str, patches: Mapping[str, str]) -> None:
        self.patches = {name: f"{package}.{patch}" for name, patch in patches.items()}

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.patches else None
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin, self.patches[name])
        return spec
