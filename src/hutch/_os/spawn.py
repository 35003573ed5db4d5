"""Starting a program with a vfork, which copies no memory, and what that program inherits."""

from __future__ import annotations

import ctypes
import os
import resource

from hutch._os import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

_SETSIGDEF = 0x4  # both as in glibc and musl
_SETSID = 0x80
_EVERY_SIGNAL = b"\xff" * 128
_ATTRIBUTES_SIZE = 512
_RLIMITS = range(16)
_IOPRIO_WHO_PROCESS = 1
_SCHED_ATTR_SIZE = 56
_SYSTEM_CALLS = {"x86_64": (252, 315), "aarch64": (31, 275)}  # ioprio_get, sched_getattr


class PosixSpawn:
    """Not `os.posix_spawn`, which has no `setsid` if Python was built for an old C library."""

    def __init__(self) -> None:
        self._spawn = libc.function("posix_spawn", 6)
        self._attributes = attributes = libc.buffer(_ATTRIBUTES_SIZE)
        libc.function("posix_spawnattr_init", 1)(attributes)
        libc.function("posix_spawnattr_setsigdefault", 2)(attributes, _EVERY_SIGNAL)
        _check(libc.function("posix_spawnattr_setflags", 2)(attributes, _SETSIGDEF | _SETSID))

    def __call__(self, program: str, argv: Iterable[str], env: Mapping[str, str]) -> int:
        """In a session of its own, with every signal at its default. Returns its pid."""
        pid, variables = ctypes.c_int(), map("=".join, env.items())
        arguments = os.fsencode(program), None, self._attributes, _array(argv), _array(variables)
        _check(self._spawn(ctypes.byref(pid), *arguments))
        return pid.value


class Inheritance:
    """What a process passes on to its children, and any other of its user's can change."""

    def __init__(self) -> None:
        ioprio_get, sched_getattr = _SYSTEM_CALLS[os.uname().machine]
        self._ioprio_get = libc.function("ioprio_get", 2, ioprio_get, symbol="syscall")
        self._sched_getattr = libc.function("sched_getattr", 4, sched_getattr, symbol="syscall")

    @staticmethod
    def can_be_read() -> bool:
        return not libc.DARWIN and os.uname().machine in _SYSTEM_CALLS

    def of(self, pid: int) -> dict[int | str, object]:
        """Each rlimit is under its number."""
        scheduling = libc.buffer(_SCHED_ATTR_SIZE)
        self._sched_getattr(pid, scheduling, _SCHED_ATTR_SIZE, 0)
        found: dict[int | str, object] = {each: resource.prlimit(pid, each) for each in _RLIMITS}
        found["scheduling"], found["affinity"] = scheduling.raw, os.sched_getaffinity(pid)
        found["io_priority"] = self._ioprio_get(_IOPRIO_WHO_PROCESS, pid)
        return found


def locate(program: str, env: Mapping[str, str]) -> str:
    """As `os.execvpe` would, which imports a module on the way. Empty if there is none."""
    if "/" in program:
        return program
    candidates = (f"{folder or '.'}/{program}" for folder in env.get("PATH", "").split(":"))
    runnable = (path for path in candidates if os.access(path, os.X_OK))
    return next((path for path in runnable if not os.path.isdir(path)), "")


def _array(words: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [os.fsencode(word) for word in words]
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))
