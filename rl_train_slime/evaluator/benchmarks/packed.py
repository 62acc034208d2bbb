"""Reads LiveCodeBench's packed tests: base64 of zlib of a pickle of JSON text. Nothing is ever unpickled."""

import base64
import itertools
import pickletools
import zlib

MAX_UNPACKED_BYTES = 512 << 20
_MOST_OPERATIONS = 32
_TEXT = {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
# SandboxFusion's copy has the text in a dictionary of one item.
_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "EMPTY_DICT", "SETITEM", "STOP"}


def unpacked(packed: str) -> str:
    """Raises ValueError."""
    inflater = zlib.decompressobj()
    try:
        pickled = inflater.decompress(base64.b64decode(packed), MAX_UNPACKED_BYTES + 1)
    except (ValueError, zlib.error):
        raise ValueError("its tests are neither JSON nor base64 of zlib") from None
    if len(pickled) > MAX_UNPACKED_BYTES:
        raise ValueError(f"its tests unpack to more than {MAX_UNPACKED_BYTES >> 20} MiB, which is the limit")
    if not inflater.eof:
        raise ValueError("its packed tests are cut short")
    try:
        operations = list(itertools.islice(pickletools.genops(pickled), _MOST_OPERATIONS))
    except ValueError:
        raise ValueError("its packed tests hold no pickle") from None
    names = [operation.name for operation, _, _ in operations]
    texts = [str(text) for operation, text, _ in operations if operation.name in _TEXT]
    if not texts or names[-1] != "STOP" or set(names) - _TEXT - _FRAMING:
        raise ValueError("its packed tests hold more than text, and such a pickle could run code")
    return texts[-1]
