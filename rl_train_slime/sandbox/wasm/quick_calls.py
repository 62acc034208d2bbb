"""Calls from strings to a string, in both directions, through wasmtime's C interface.

The Python package looks a function's type up again at each call, which is most of what a call costs. Its version is
pinned, since this uses its private bindings.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from wasmtime import Store, WasmtimeError, _ffi
from wasmtime.component import Func, LinkerInstance
from wasmtime.component._enter import enter_wasm

_BYTES = ctypes.POINTER(_ffi.wasm_byte_t)
_NO_FINALIZER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)()
_callbacks: list[object] = []  # wasmtime holds only their addresses.


def add(place: LinkerInstance, name: str, function: Callable[[str, str], str | None]) -> None:
    """`function` must not raise. It returns None to end the instance with a trap."""

    def serve(_data: Any, _store: Any, _type: Any, arguments: Any, _count: int, results: Any, _room: int) -> int:
        if (reply := function(_read(arguments[0]), _read(arguments[1]))) is None:
            return ctypes.cast(_ffi.wasmtime_error_new(b"ended"), ctypes.c_void_p).value or 0
        _write(results[0], reply)
        return 0

    _callbacks.append(callback := _ffi.wasmtime_component_func_callback_t(serve))
    if error := _ffi.wasmtime_component_linker_instance_add_func(
        place.ptr(), ctypes.create_string_buffer(name.encode()), len(name), callback, None, _NO_FINALIZER
    ):
        raise WasmtimeError._from_ptr(error)


def call(function: Func, store: Store, *texts: str) -> str:
    *arguments, result = values = (_ffi.wasmtime_component_val_t * (len(texts) + 1))()
    try:
        for argument, text in zip(arguments, texts, strict=True):
            _write(argument, text)
        enter_wasm(
            lambda: _ffi.wasmtime_component_func_call(function._func, store._context(), values, len(texts), result, 1)
        )
        return _read(result)
    finally:
        for value in values:
            _ffi.wasmtime_component_val_delete(value)


def _read(value: Any) -> str:
    text = value.of.string
    return _ffi.to_str_raw(text.data, text.size)


def _write(value: Any, text: str) -> None:
    encoded = text.encode()
    _ffi.wasm_byte_vec_new(value.of.string, len(encoded), ctypes.cast(ctypes.c_char_p(encoded), _BYTES))
    value.kind = _ffi.WASMTIME_COMPONENT_STRING
