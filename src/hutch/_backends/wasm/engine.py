"""wasmtime's settings, and memories that are counted together.

wasmtime's own limit is per memory, and does not report when it was reached. So core modules
get their memories from here, through the C API's memory creator.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import wasmtime
from wasmtime import _bindings as c_api

LARGEST_STACK = 256 * 2**20
"""The most native stack that any guest's calls may take. The thread that runs it needs more."""

_STACK = 8 * 2**20
_MOST_OF_A_KIND = 8  # memories, tables or instances
_TABLE_ENTRY = 8
_TABLES_SHARE = 4  # all tables together may take this part of `memory`
_ADDRESS_SPACE = 4 * 2**30 + 2 * LARGEST_STACK  # one memory's reservation, and a worker's threads
_NO_ACCESS = 0
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def settings(stack: int) -> wasmtime.Config:
    config = wasmtime.Config()
    config.max_wasm_stack = stack
    c_api.wasmtime_config_async_stack_size_set(config.ptr(), 2 * stack)  # unused, but compared
    return config


def startup_error() -> str | None:
    """Why wasmtime cannot run in this process, and the fix. None if it can."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = _libc.mmap(None, _ADDRESS_SPACE, _NO_ACCESS, flags, -1, 0)
    if start == _FAILED:
        return f"it needs {_ADDRESS_SPACE / 2**30} GiB of address space; raise `ulimit -v`"
    refused = _libc.mprotect(start, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
    _libc.munmap(start, _ADDRESS_SPACE)
    if refused:
        return "this process may not make memory executable; turn MemoryDenyWriteExecute= off"
    return None


class MemoryMeter:
    """The size of all of one store's memories."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.peak = 0
        self.refused = False

    def admit(self, more: int) -> None:
        if self.limit is not None and self.peak + more > self.limit:
            self.refused = True
            raise MemoryError("it needs more than the memory limit")
        self.peak += more  # a memory never shrinks


class _Memory:
    """Compiled code checks no bounds: it relies on a fault anywhere in the rest of the mapping."""

    def __init__(self, meter: MemoryMeter, capacity: int, guard: int) -> None:
        self.size = 0
        self.capacity = capacity
        self._meter = meter
        self._length = guard + capacity + guard
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._start = _libc.mmap(None, self._length, _NO_ACCESS, flags, -1, 0)
        if self._start == _FAILED:
            raise MemoryError("there is no address space for a memory")
        self.base: int = self._start + guard

    def grow(self, size: int) -> None:
        self._meter.admit(size - self.size)
        usable = mmap.PROT_READ | mmap.PROT_WRITE
        if size > self.capacity or (size and _libc.mprotect(self.base, size, usable)):
            raise MemoryError("a memory cannot be that large")
        self.size = size

    def release(self) -> None:
        _libc.munmap(self._start, self._length)


_meter = MemoryMeter(0)  # of the latest store: a worker runs one at a time
_memories: dict[int, _Memory] = {}


def _error_from(action: Callable[[], object]) -> int:
    """ctypes would turn an exception into 0, which means success."""
    try:
        action()
    except BaseException as error:
        failure = c_api.wasmtime_error_new(str(error).encode())
        return ctypes.addressof(failure.contents)
    return 0


def _create(_: object, request: Any, result: Any) -> int:
    def create() -> None:
        asked, given = request.contents, result.contents
        memory = _Memory(_meter, asked.reserved_size_in_bytes, asked.guard_size_in_bytes)
        try:
            memory.grow(asked.minimum)
        except MemoryError:
            memory.release()
            raise
        _memories[memory.base] = memory
        given.env = memory.base
        given.get_memory, given.grow_memory, given.finalizer = _MEMORY_CALLBACKS

    return _error_from(create)


def _describe(base: int, size: Any, capacity: Any) -> int:
    size[0], capacity[0] = _memories[base].size, _memories[base].capacity
    return base


_CREATE = c_api.wasmtime_new_memory_callback_t(_create)
_MEMORY_CALLBACKS = (
    c_api.wasmtime_memory_get_callback_t(_describe),
    c_api.wasmtime_memory_grow_callback_t(
        lambda base, size: _error_from(lambda: _memories[base].grow(size))
    ),
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda base: _memories.pop(base).release()),
)


@cache
def engine() -> wasmtime.Engine:
    """For core modules. Its stores must come from `metered_store`."""
    config = settings(_STACK)
    config.memory_init_cow = False  # which takes a mapping of wasmtime's own
    creator = c_api.wasmtime_memory_creator_t(new_memory=_CREATE)
    c_api.wasmtime_config_host_memory_creator_set(config.ptr(), ctypes.byref(creator))
    return wasmtime.Engine(config)


@contextmanager
def metered_store(memory: int | None) -> Iterator[tuple[wasmtime.Store, MemoryMeter]]:
    global _meter
    _meter = MemoryMeter(memory)
    entries = -1 if memory is None else memory // (_TABLES_SHARE * _MOST_OF_A_KIND * _TABLE_ENTRY)
    with wasmtime.Store(engine()) as store:
        store.set_limits(-1, entries, *[_MOST_OF_A_KIND] * 3)
        yield store, _meter
