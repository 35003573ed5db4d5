"""The owner of hutch's process-wide state, and of its one at-fork hook.

A forked child closes hutch's descriptors, so that it keeps no sandbox open, and starts with a new
value in each `PerProcess`. Only caches of plain facts, which hold in the child too, live elsewhere.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar


class _Closeable(Protocol):
    def close(self) -> None: ...


_T = TypeVar("_T", bound=_Closeable)
_V = TypeVar("_V")

_held: weakref.WeakSet[_Closeable] = weakref.WeakSet()
_state: list["PerProcess[Any]"] = []
_inherited: list[object] = []


class PerProcess(Generic[_V]):
    """A module's state that belongs to one process: locks, tasks, helpers and spare sandboxes."""

    def __init__(self, make: Callable[[], _V]) -> None:
        self.make = make
        self.value = make()
        _state.append(self)


class Descriptor:
    """A file descriptor that is closed once only, and in every forked child."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        closed_on_fork(self)

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def closed_on_fork(resource: _T) -> _T:
    _held.add(resource)
    return resource


def _after_fork_in_child() -> None:
    for resource in list(_held):
        resource.close()
    for each in _state:
        _inherited.append(each.value)  # freeing it would run the parent's cleanup
        each.value = each.make()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
