"""Looking at this process and its descendants from outside hutch, and waiting for it to settle."""

import asyncio
import contextlib
import os
import threading
from pathlib import Path

from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import wait_for

MIB = 2**20
_LIFELONG = "Engine._keep_referenced"  # which holds the connection to Docker


def await_teardown():
    """`run` returns before its sandbox is gone, and no public call waits for that."""

    def is_passing(task):
        return not task.done() and task.get_coro().__qualname__ != _LIFELONG

    async def drain():
        while pending := list(filter(is_passing, event_loop._runner.value.tasks)):
            await asyncio.wait(pending)

    wait_for(drain())


def memory_field(path, name):
    """The bytes in one line of a file such as /proc/self/status."""
    return int(_fields(path)[name].split()[0]) * 1024


def family(top=None):
    """The ids of a process, by default this one, and all its descendants."""
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parent = int(_fields(f"/proc/{pid}/status")["PPid"])
            children.setdefault(parent, []).append(int(pid))
    found = [top or os.getpid()]
    for pid in found:
        found += children.get(pid, [])
    return found


def proportional_size(pids):
    total = 0
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            total += memory_field(f"/proc/{pid}/smaps_rollup", "Pss")
    return total


def context_switches(pids):
    """By thread, for all but the one that asks."""
    counts = {}
    for pid in pids:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            fields = _fields(thread / "status")
            kinds = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
            counts[int(thread.name)] = sum(int(fields[kind]) for kind in kinds)
    del counts[threading.get_native_id()]
    return counts


def _fields(path):
    lines = Path(path).read_text(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)
