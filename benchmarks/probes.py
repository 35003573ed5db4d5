"""Looking at this process and its descendants from outside hutch, and waiting for it to settle."""

import contextlib
import os
import threading
import time
from pathlib import Path

from cpu_time import meter

MIB = 2**20
_QUIET = 0.05  # how long nothing must have run


def await_teardown(patience=10):
    """Wait for the other threads and all descendants to go quiet, and return when they did.

    `run` returns before its sandbox is cleaned up, and no public call waits for that. The time is
    a `perf_counter`. If they are still busy after `patience` seconds, it is the time then.
    """
    with meter.sparing_this_thread():
        start = since = now = time.perf_counter()
        last = _activity()
        while now - since < _QUIET:  # as of the last look, which may itself take longer than that
            if now - start > patience:
                return now
            time.sleep(_QUIET / 10)
            now, seen = time.perf_counter(), _activity()
            if seen is None or seen != last:
                since, last = now, seen
        return since


def _activity():
    """Something that changes whenever one of them runs, or None if one is running now."""
    try:
        threads = _other_threads(family())
    except OSError:  # it has just ended
        return None
    if any(fields["State"].split()[0] in "RD" for fields in threads.values()):
        return None
    return {thread: _switches(fields) for thread, fields in threads.items()}


def memory_field(path, name):
    """The bytes in one line of a file such as /proc/self/status."""
    return int(_fields(path)[name].split()[0]) * 1024


def family(top=None):
    """The ids of a process, by default this one, and all its descendants."""
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                parent = int(file.read(256).rpartition(b")")[2].split()[1])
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
    return {thread: _switches(fields) for thread, fields in _other_threads(pids).items()}


def _other_threads(pids):
    threads = (thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir())
    found = {int(thread.name): _fields(thread / "status") for thread in threads}
    del found[threading.get_native_id()]
    return found


def _switches(fields):
    return int(fields["voluntary_ctxt_switches"]) + int(fields["nonvoluntary_ctxt_switches"])


def _fields(path):
    lines = Path(path).read_text(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)
