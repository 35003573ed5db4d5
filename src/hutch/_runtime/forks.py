"""Closing hutch's descriptors in a forked child, so that it keeps no sandbox open."""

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


def _close_all() -> None:
    for resource in list(_held):
        resource.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
