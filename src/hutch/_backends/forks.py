"""Keeping a forked child of the caller from holding on to its parent's sandboxes."""

import os
import weakref
from typing import Protocol, TypeVar


class _Closeable(Protocol):
    def close(self) -> None: ...


_T = TypeVar("_T", bound=_Closeable)
_held: weakref.WeakSet[_Closeable] = weakref.WeakSet()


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


def _let_go() -> None:
    for resource in list(_held):
        resource.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
