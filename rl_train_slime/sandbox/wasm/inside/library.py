"""The standard library, for instances that have no files to import it from."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

# Importing one of the others compiles it, for which the answer pays.
_PRELOADED = (
    "argparse array base64 binascii bisect calendar cmath codecs collections.abc contextlib copy csv dataclasses "
    "datetime decimal difflib doctest enum fractions functools graphlib hashlib heapq hmac html itertools json keyword "
    "logging math numbers operator pickle pprint queue random re secrets shlex statistics string struct textwrap "
    "threading time timeit traceback typing unicodedata unittest.mock urllib.parse uuid warnings weakref zlib "
    "_pylong _strptime encodings.ascii encodings.latin_1 encodings.unicode_escape"
)
_USELESS = frozenset({"ensurepip", "idlelib", "pydoc_data", "site-packages", "test", "tkinter", "turtledemo", "venv"})


class _Sources(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, root: Path) -> None:
        files = (file for file in root.rglob("*.py") if file.relative_to(root).parts[0] not in _USELESS)
        self._sources = {str(file): file.read_bytes() for file in files}
        self._files = {
            ".".join(Path(file).relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
            for file in self._sources
        }

    def find_spec(self, fullname: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_loader(fullname, self) if fullname in self._files else None

    def get_filename(self, fullname: str) -> str:
        return self._files[fullname]

    def get_data(self, path: str) -> bytes:
        if path not in self._sources:
            raise FileNotFoundError(path)
        return self._sources[path]


def preload() -> None:
    for name in _PRELOADED.split():
        importlib.import_module(name)


def take_along() -> None:
    """From here on, every import comes from memory."""
    sources = _Sources(Path(os.environ["PYTHONHOME"]))
    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = sources
