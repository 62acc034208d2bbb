"""Makes the snapshot's objects immortal (PEP 683), so that an instance need not copy a page just to count a reference.

Python code cannot do that to an object. So the snapshot carries a list of them, and the compiled file is changed.
"""

import gc
import re
import struct
from types import CodeType
from typing import Any

# They are in capitals only in the objects that are looked for, and not in this module's constants.
_ANCHOR, _HEADING = b"the anchor of this snapshot", b"the objects of this snapshot"
_WORD, _PAIR = struct.Struct("<I"), struct.Struct("<II")
_IMMORTAL_FROM, _IMMORTAL = 1 << 30, 5 << 28  # As in CPython's refcount.h, for 32 bits.
_BYTES_HEADER = 16

_kept: list[object] = []


def list_objects() -> None:
    """In the snapshot. It keeps them all alive, so their addresses stay true."""
    found: dict[int, object] = {}
    unread: list[Any] = gc.get_objects()
    own = {id(found), id(unread)}
    while unread:
        if id(thing := unread.pop()) not in found and id(thing) not in own:
            found[id(thing)] = thing
            unread += gc.get_referents(thing)
            if type(thing) is CodeType:  # The collector looks into neither of these.
                unread += (thing.co_consts, thing.co_names)
            elif type(thing) is dict or type(thing) is tuple:
                unread += thing
    anchor, objects = _ANCHOR.upper(), list(found.values())
    pairs = b"".join(_PAIR.pack(id(thing), id(type(thing))) for thing in objects)
    _kept.extend([anchor, objects, _HEADING.upper() + _PAIR.pack(id(anchor), len(objects)) + pairs])


def mark_objects(compiled: bytearray) -> None:
    """It holds the snapshot's memory in one piece. Raises ValueError unless each object is where it is said to be."""
    for heading in re.finditer(_HEADING.upper(), bytes(compiled)):
        anchor, count = _PAIR.unpack_from(compiled, heading.end())
        table = compiled[heading.end() + _PAIR.size :][: count * _PAIR.size]
        if not count or len(table) != count * _PAIR.size:
            continue
        start = compiled.index(_ANCHOR.upper()) - _BYTES_HEADER - anchor
        places = [(start + address, kind) for address, kind in _PAIR.iter_unpack(table)]
        if all(0 <= at < len(compiled) - 8 and _PAIR.unpack_from(compiled, at)[1] == kind for at, kind in places):
            for at, _ in places:
                if _WORD.unpack_from(compiled, at)[0] < _IMMORTAL_FROM:
                    _WORD.pack_into(compiled, at, _IMMORTAL)
            return
    raise ValueError("the snapshot's objects were not found in the compiled file")
