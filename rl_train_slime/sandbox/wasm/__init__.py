"""The `wasm` backend: a server whose judge and guests are instances of CPython under wasmtime.

`cache` and `build` make that CPython, with `inside` and every entry already imported. Only a server loads wasmtime.
"""
