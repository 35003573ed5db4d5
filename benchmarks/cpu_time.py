"""The processor time that a contender uses, counted in three ways.

`getrusage` would not do: it leaves out live helpers, and the children of a process that ignores
SIGCHLD. A cgroup's counter has both. The machine's also has the kernel's threads, which free
namespaces and cgroups, and Docker's engine, but it needs the machine to be quiet.
"""

import contextlib
import os
import time
from pathlib import Path

_PATIENCE = 10  # for helpers to end after their caller
_CPUACCT = Path("/sys/fs/cgroup/cpuacct")
_BUSY_COLUMNS = (1, 2, 3, 6, 7)  # of /proc/stat: user, nice, system, irq and softirq


class Meter:
    """Adds up the seconds of the `caller`, the `machine` and, in a cgroup, the `tree`."""

    def __init__(self):
        self._cgroup = None
        self._seconds = {}

    def join(self, cgroup):
        Path(cgroup, "cgroup.procs").write_text("0")
        self._cgroup = cgroup

    def start(self):
        self._seconds = {}
        self.resume()

    def stop(self):
        self.pause()
        return self._seconds

    def resume(self):
        self._add(self._read(), -1)

    def pause(self):
        self._add(self._read(), 1)

    @contextlib.contextmanager
    def paused(self):
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @contextlib.contextmanager
    def sparing_this_thread(self):
        """For watching the others, who go on being counted."""
        before = time.thread_time()
        try:
            yield
        finally:
            self._add(dict.fromkeys(self._seconds, time.thread_time() - before), -1)

    def _add(self, seconds, sign):
        for name, each in seconds.items():
            self._seconds[name] = self._seconds.get(name, 0) + sign * each

    def _read(self):
        seconds = {"caller": time.process_time()}  # first: it brings the cgroup's count up to date
        if self._cgroup:
            seconds["tree"] = _used_in(self._cgroup)
        return seconds | {"machine": _used_by_machine()}


meter = Meter()
"""This process's. A contender pauses it for what it does not time."""


@contextlib.contextmanager
def counting_cgroup():
    """Yields a new cgroup below this process's own, which only counts, or else None.

    On v2 there is none, since moving the caller would change where hutch puts its sandboxes.
    """
    above = None if os.environ.get("HUTCH_CGROUP") else _own_cpuacct()
    if not above or not os.access(above, os.W_OK):
        yield None
        return
    folder = above / f"benchmark-{os.urandom(6).hex()}"
    folder.mkdir()
    try:
        yield folder
    finally:
        _remove(folder)


def _used_in(cgroup):
    return int((cgroup / "cpuacct.usage").read_text()) / 1e9


def _used_by_machine():
    if (_CPUACCT / "release_agent").exists():  # which only the real root has
        return _used_in(_CPUACCT)
    with open("/proc/stat") as file:  # sampled at each tick, so it is rough for short work
        ticks = file.readline().split()
    return sum(int(ticks[column]) for column in _BUSY_COLUMNS) / os.sysconf("SC_CLK_TCK")


def _own_cpuacct():
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "cpuacct" in controllers.split(","):
            return _CPUACCT / path.lstrip("/")
    return None


def _remove(cgroup):
    deadline = time.monotonic() + _PATIENCE
    while cgroup.exists():
        try:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)
