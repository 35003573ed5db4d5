"""Compiling each module once, and checking that it can be linked. This runs in a worker."""

import contextlib
import hashlib
import os
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import cache
from typing import Generic, TypeVar

import wasmtime

from hutch._backends.wasm.faults import invalid_module, missing_export, missing_imports
from hutch._backends.wasm.sources import HEADER, check_header
from hutch._backends.wasm.store import private_folder, write_whole

_T = TypeVar("_T")


class Recent(Generic[_T]):
    """The values that were used last."""

    def __init__(self) -> None:
        self._values: OrderedDict[object, _T] = OrderedDict()

    def get(self, key: object, make: Callable[[], _T], size: int) -> _T:
        value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        while len(self._values) > size:
            self._values.popitem(last=False)
        return value


_modules: Recent[wasmtime.Module] = Recent()


def compiled_module(
    engine: wasmtime.Engine,
    digest: str,
    source: Callable[[], bytes],
    cache_size: int,
    name: str = "the module",
) -> wasmtime.Module:
    """From memory, or else from the disk. Only if it is in neither is `source` called."""
    return _modules.get(
        (engine, digest),
        lambda: _load(engine, digest) or _compile(engine, source(), name),
        cache_size,
    )


def _load(engine: wasmtime.Engine, digest: str) -> wasmtime.Module | None:
    path = _place_of(engine, digest)
    try:
        os.utime(path)
        return wasmtime.Module.deserialize_file(engine, path)
    except (OSError, UnicodeError, wasmtime.WasmtimeError):
        return None


def _compile(engine: wasmtime.Engine, content: bytes, name: str) -> wasmtime.Module:
    check_header(content, name)  # wasmtime would take anything else for the text format
    try:
        module = wasmtime.Module(engine, content)
    except wasmtime.WasmtimeError as error:
        raise invalid_module(name, str(error)) from None
    with contextlib.suppress(OSError):  # a full disk costs only the next compilation
        write_whole(_place_of(engine, hashlib.sha256(content).hexdigest()), module.serialize())
    return module


def _place_of(engine: wasmtime.Engine, digest: str) -> str:
    return os.path.join(private_folder("compiled"), f"{digest}-{_flavour(engine)}.cwasm")


@cache
def _flavour(engine: wasmtime.Engine) -> str:
    """Even an empty module records wasmtime's version and settings, and the processor's kind."""
    return hashlib.sha256(wasmtime.Module(engine, HEADER).serialize()).hexdigest()[:16]


def check_imports(module: wasmtime.Module, provided: Collection[str], name: str) -> None:
    """`provided` names the namespaces that will be linked."""
    missing = [
        f"{each.module}.{each.name}" for each in module.imports if each.module not in provided
    ]
    if missing:
        raise missing_imports(name, missing)


def check_export(module: wasmtime.Module, function: str, name: str) -> None:
    functions = [each.name for each in module.exports if isinstance(each.type, wasmtime.FuncType)]
    if function not in functions:
        raise missing_export(name, function, functions)
