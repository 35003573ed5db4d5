"""Telling whether a dictionary has changed, without touching what it holds.

To look at an object is to write to its reference count, which in a fork copies a page. So the
dictionary's table of addresses is compared first, as bytes.
"""

from __future__ import annotations

import builtins
import ctypes

from hutch._guest.warm.c_api import capi

# `has_changed` runs amid the code, which may have replaced any built-in.
globals()["__builtins__"] = vars(builtins).copy()

_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)
_KEYS_OFFSET = dict.__basicsize__ - 2 * _POINTER_SIZE  # it ends in `ma_keys` and `ma_values`
_KEYS_HEADER = 16  # up to `dk_version`, which changes when bytecode is specialised
_READ_ONLY = 0x100

_copies = bytearray()  # one object for all, so that they share one reference count


class DictSnapshot:
    __slots__ = ("_ignored", "_items", "_namespace", "_regions")

    def __init__(self, namespace: dict[str, object], ignored: tuple[str, ...] = ()) -> None:
        self._namespace, self._ignored = namespace, ignored
        self._items = self._current_items()  # held, so that no address can be used again
        pointer = id(namespace) + _KEYS_OFFSET
        keys = ctypes.c_size_t.from_address(pointer).value
        size = namespace.__sizeof__() - dict.__basicsize__
        # The pointer comes first: once it has changed, the table has been freed.
        self._regions = (
            _remember(pointer, _POINTER_SIZE),
            _remember(keys + _KEYS_HEADER, size - _KEYS_HEADER),
        )

    def has_changed(self) -> bool:
        for region, offset in self._regions:
            if not _copies.startswith(region, offset):
                now, then = self._current_items(), self._items
                return now.keys() != then.keys() or any(now[key] is not then[key] for key in now)
        return False

    def _current_items(self) -> dict[str, object]:
        items = self._namespace.copy()
        for key in self._ignored:
            items.pop(key, None)
        return items


def _remember(address: int, size: int) -> tuple[memoryview, int]:
    capi.PyMemoryView_FromMemory.restype = ctypes.py_object
    region = capi.PyMemoryView_FromMemory(
        ctypes.c_void_p(address), ctypes.c_ssize_t(size), _READ_ONLY
    )
    _copies.extend(region)
    return region, len(_copies) - len(region)
