"""wasmtime's settings, which compiled code must match. As a script, it compiles a component to a file."""

import sys
from pathlib import Path

import wasmtime
from wasmtime import _ffi
from wasmtime.component import Component

STACK_BYTES = 32 << 20
"""So large that CPython's own check, on the stack that it keeps in its memory, comes first."""


def make_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.max_wasm_stack = STACK_BYTES
    # Unused, but wasmtime insists that it is the larger. The Python package does not wrap this setting.
    _ffi.wasmtime_config_async_stack_size_set(config.ptr(), 2 * STACK_BYTES)
    return wasmtime.Engine(config)


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(Component.from_file(make_engine(), sys.argv[1]).serialize())
