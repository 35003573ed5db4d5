"""Filling the holes in the template's heaps, so that a fork's new objects lie side by side.

Left open, the holes are used first. They are strewn over every page, and a fork copies a whole page
to use one.
"""

from __future__ import annotations

import ctypes
from itertools import repeat, starmap

from hutch._guest.warm.c_api import IS_GLIBC, capi

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# pymalloc's. Were they wrong, some holes would stay or some memory be wasted.
_POOL_SIZE = 2**14
_POOL_HEADER = 48
_BLOCK_SIZES = range(48, 513, 16)
_MOST_ROUNDS = 16

# glibc's: each size that has a cache for the thread, and how many chunks that holds.
_CACHED_SIZES = range(24, 1033, 16)
_CACHE_DEPTH = 7

_fillers: list[object] = []


class _MallocInfo(ctypes.Structure):
    _fields_ = (("unused", ctypes.c_int * 8), ("free", ctypes.c_int), ("top", ctypes.c_int))


def fill() -> None:
    _fill_pools(16, object, ())
    _fill_pools(32, complex, (1, 1))
    for size in _BLOCK_SIZES:
        _fill_pools(size, bytes, (size - bytes.__basicsize__,))
    if IS_GLIBC:
        _fill_c_heap()


def _fill_pools(size: int, make: Callable[..., object], args: tuple[int, ...]) -> None:
    """An empty pool is begun only when all others of its block size are full."""
    capacity = (_POOL_SIZE - _POOL_HEADER) // size
    for _ in range(_MOST_ROUNDS):
        blocks = list(starmap(make, repeat(args, 2 * capacity)))
        pools = [id(block) // _POOL_SIZE for block in blocks]
        for pool in pools[0], pools[capacity]:
            if pools.count(pool) == capacity:
                _fillers.extend(blocks[: pools.index(pool)])
                return
        _fillers.extend(blocks)


def _fill_c_heap() -> None:
    """The largest holes go first. Once none fits, `malloc` cuts from the top of the heap."""
    capi.malloc.restype = capi.sbrk.restype = ctypes.c_size_t
    capi.mallinfo.restype = _MallocInfo
    for size in _CACHED_SIZES:
        for _ in range(_CACHE_DEPTH):
            capi.malloc(size)
    capi.malloc_trim(0)
    info = capi.mallinfo()
    top = capi.sbrk(0) - info.top
    for size in (2**power - 8 for power in range(14, 4, -1)):
        for _ in range(info.free // size):
            if capi.malloc(size) >= top:
                break
