"""Process information from macOS's libproc. The layouts are those of <sys/proc_info.h>."""

from __future__ import annotations

import ctypes
import os
from struct import iter_unpack, unpack_from

from hutch._os import libc

_BSD_INFO_WITH_UNIQUE_ID = 18, 192  # flavour, size
_TASK_INFO = 4, 96
_USAGE = 1, 144
_ROOM_FOR_MORE = 256
_GLOBAL_NAME = 2
_NO_REPORT = 0x40000000

_list_all = libc.function("proc_listallpids", 2)
_info = libc.function("proc_pidinfo", 5)
_usage = libc.function("proc_pid_rusage", 3)
_timebase = libc.function("mach_timebase_info", 1)


class BsdInfo:
    """`serial` is never reused, and `parent_serial` stays the same after the parent exits."""

    def __init__(
        self, pid: int, parent: int, session: int, serial: int, parent_serial: int
    ) -> None:
        self.pid = pid
        self.parent = parent
        self.session = session
        self.serial = serial
        self.parent_serial = parent_serial


def all_pids() -> list[int]:
    room = libc.buffer(4 * (_list_all(None, 0) + _ROOM_FOR_MORE))
    count = _list_all(room, len(room))
    return [pid for (pid,) in iter_unpack("i", room.raw[: 4 * count]) if pid > 1]


def bsd_info(pid: int) -> BsdInfo | None:
    """None if the process has ended, or cannot be inspected."""
    if not (record := _record(pid, *_BSD_INFO_WITH_UNIQUE_ID)):
        return None
    try:
        session = os.getsid(pid)
    except OSError:
        session = 0
    return BsdInfo(pid, unpack_from("I", record, 16)[0], session, *unpack_from("QQ", record, 152))


def threads(pid: int) -> int:
    record = _record(pid, *_TASK_INFO)
    return unpack_from("i", record, 84)[0] if record else 1


def usage(pid: int) -> tuple[float, float, int]:
    """Its own CPU time, that of the children it has reaped, and the memory that is its alone."""
    flavour, size = _USAGE
    record, timebase = libc.buffer(size), libc.buffer(8)
    try:
        _usage(pid, flavour, record)
    except OSError:
        return 0.0, 0.0, 0
    _timebase(timebase)
    numerator, denominator = unpack_from("II", timebase.raw)
    tick = numerator / denominator / 1e9  # not a nanosecond on Apple's own processors
    own, children = (sum(unpack_from("QQ", record.raw, offset)) * tick for offset in (16, 96))
    return own, children, unpack_from("Q", record.raw, 72)[0]


def is_sandboxed(pid: int) -> bool:
    return _sandbox_check(pid, None, 0) == 1


def may_look_up(pid: int, service: str) -> bool | None:
    """Whether its profile lets it ask for a Mach service. None if there is no answer."""
    answer = _sandbox_check(pid, b"mach-lookup", _GLOBAL_NAME | _NO_REPORT, service.encode())
    return None if answer < 0 else answer == 0


def _sandbox_check(pid: int, operation: bytes | None, kind: int, *subject: bytes) -> int:
    check = ctypes.CDLL(None).sandbox_check
    check.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_int]  # the rest are variadic
    return int(check(pid, operation, kind, *subject))


def _record(pid: int, flavour: int, size: int) -> bytes:
    record = libc.buffer(size)
    return record.raw if _info(pid, flavour, 0, record, size) == size else b""
