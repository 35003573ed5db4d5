"""Compiling each module once. This runs in a worker."""

import contextlib
import hashlib
import os
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import wasmtime

from hutch._backends.wasm.engine import engine
from hutch._wasm_modules.disk_cache import private_folder, write_whole
from hutch._wasm_modules.module_errors import invalid_module
from hutch._wasm_modules.sources import HEADER, check_header

_T = TypeVar("_T")


class LruCache(Generic[_T]):
    """A least-recently-used cache."""

    def __init__(self) -> None:
        self._values: OrderedDict[object, _T] = OrderedDict()

    def get(self, key: object, make: Callable[[], _T], size: int) -> _T:
        value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        while len(self._values) > size:
            self._values.popitem(last=False)
        return value


def compiled_module(digest: str, source: Callable[[], bytes], name: str) -> wasmtime.Module:
    """`source` is called only if the disk has no machine code for it."""
    path = os.path.join(
        private_folder("compiled"), f"{digest}-{_engine_fingerprint(engine())}.cwasm"
    )
    with contextlib.suppress(OSError, UnicodeError, wasmtime.WasmtimeError):
        os.utime(path)  # for LRU eviction
        return wasmtime.Module.deserialize_file(engine(), path)
    check_header(content := source(), name)  # wasmtime would take the rest for the text format
    try:
        module = wasmtime.Module(engine(), content)
    except wasmtime.WasmtimeError as error:
        raise invalid_module(name, str(error)) from None
    with contextlib.suppress(OSError):  # a full disk costs only the next compilation
        write_whole(path, module.serialize())
    return module


@cache
def _engine_fingerprint(engine: wasmtime.Engine) -> str:
    """Even an empty module records wasmtime's version and settings, and the processor's kind."""
    return hashlib.sha256(wasmtime.Module(engine, HEADER).serialize()).hexdigest()[:16]
