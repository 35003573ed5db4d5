"""Parent-death pipes: without a PID namespace, they kill the code when the guest dies.

When one end of a pipe closes, the kernel signals the owner of the other. The guest holds both ends
of a pipe for each process group, with that group as the owner and SIGKILL as the signal.
"""

from __future__ import annotations

import os

from hutch._c_modules import _signal
from hutch._os import libc

_F_SETFL, _F_SETOWN, _F_SETSIG = 4, 8, 10
_MIN_SWEEP_SIZE = 16

_fcntl = libc.function("fcntl", 3)


class ParentDeathPipes:
    def __init__(self) -> None:
        self._is_needed = os.getpid() != 1 and not libc.DARWIN
        self._pipes: dict[int, tuple[int, int]] = {}
        self._sweep_at = _MIN_SWEEP_SIZE

    def attach(self, leader: int) -> None:
        """For the group that this process leads, or is about to."""
        if not self._is_needed:
            return
        if len(self._pipes) >= self._sweep_at:
            self._sweep()
        if leader not in self._pipes:
            self._pipes[leader] = os.pipe()
        try:
            for end in self._pipes[leader]:  # either may be the first to close
                _fcntl(end, _F_SETOWN, -leader)
                _fcntl(end, _F_SETSIG, _signal.SIGKILL)
                _fcntl(end, _F_SETFL, os.O_ASYNC)
        except ProcessLookupError:
            pass

    def _sweep(self) -> None:
        for leader in [pid for pid in self._pipes if not _exists(pid) and not _exists(-pid)]:
            for end in self._pipes.pop(leader):
                os.close(end)
        self._sweep_at = max(2 * len(self._pipes), _MIN_SWEEP_SIZE)


def _exists(target: int) -> bool:
    try:
        os.kill(target, 0)
    except OSError:  # also if the id has passed to a process outside
        return False
    return True
