"""`hutch._os.libproc`, answered from /proc. Unlike macOS, it forgets an orphan's parent."""

import os
from types import SimpleNamespace as BsdInfo

_TICK = 1 / os.sysconf("SC_CLK_TCK")


def _fields(pid):
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return [0, *map(int, fields[1:22])] if fields and fields[0] not in b"ZX" else None


def _serial(pid, fields):
    return fields[19] * 2**22 + pid if fields else 0


def all_pids():
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def bsd_info(pid):
    if not (fields := _fields(pid)):
        return None
    parent, session = fields[1], fields[3]
    parent_serial = _serial(parent, _fields(parent))
    return BsdInfo(
        pid=pid,
        parent=parent,
        session=session,
        serial=_serial(pid, fields),
        parent_serial=parent_serial,
    )


def threads(pid):
    return fields[17] if (fields := _fields(pid)) else 1


def usage(pid):
    if not (fields := _fields(pid)):
        return 0.0, 0.0, 0
    memory = fields[21] * os.sysconf("SC_PAGE_SIZE")
    return sum(fields[11:13]) * _TICK, sum(fields[13:15]) * _TICK, memory


def is_sandboxed(pid):
    return False


def may_look_up(pid, service):
    return True
