"""Two import hooks: one patches modules as they load, the other fakes GPU-only packages."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FrameType, ModuleType
from typing import Any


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


class _Placeholder(type):
    """A class with every attribute. It can be imported, subclassed and named in annotations."""

    def __getattr__(cls, name: str) -> "_Placeholder":
        return _placeholder(name)


def _placeholder(name: str) -> _Placeholder:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Placeholder(name, (), {})


class AbsentPackages:
    """`absent` maps a package to those that only it finds. Others, such as transformers, must see them missing."""

    def __init__(self, absent: Mapping[str, set[str]]) -> None:
        self.absent = absent

    def install(self) -> None:
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.absent.get(_importing_package(sys._getframe(1)), ()):
            return None
        if name == "torchvision":
            _let_transformers_look_first()
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _placeholder


def _importing_package(frame: FrameType | None) -> str:
    while frame:
        package: str = frame.f_globals.get("__name__", "").partition(".")[0]
        if "importlib" not in package:
            return package
        frame = frame.f_back
    return ""


def _let_transformers_look_first() -> None:
    """It remembers these answers, so they must come from before the fake is in `sys.modules`."""
    from transformers.utils import import_utils

    import_utils.is_torchvision_available()
    import_utils.is_torchvision_v2_available()
