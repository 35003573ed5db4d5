"""The watchdog within a container, whose limits cover the guest and the code together."""

from __future__ import annotations

import ctypes
import os
from time import monotonic

from hutch._c_modules import _signal
from hutch._guest.server.limits.watchdog import Watchdog
from hutch._os import libc, orphans, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.server.limits.interfaces import Command, ExitReport, Sandbox
    from hutch._guest.server.limits.watchdog import UsageTally
    from hutch._os.processes import ProcessInfo
    from hutch._wire.requests import WatchedLimits
    from hutch._wire.settings import ContainerLimits

    Trees = dict[UsageTally, list[ProcessInfo]]

_CGROUP = "/sys/fs/cgroup"
_OOM_KILLS = ("memory.events", "memory/memory.oom_control")  # version 2, then version 1
_REFUSED_FORKS = ("pids.events", "pids/pids.events")
_MOST_TASKS = ("pids.max", "pids/pids.max")
_THREADS = "/proc/self/task"
_SUBREAPER_AND_CHILD = 2
_TIME_TO_SHRINK = 1.0
_STACK = 256 * 1024  # address space; one page of it is ever used


class ContainerWatchdog(Watchdog):
    """Reads the event counters of the container's cgroup, which it cannot write to."""

    def __init__(self, guest: Sandbox, settings: ContainerLimits) -> None:
        super().__init__(guest)
        self._headroom = settings["spare_tasks"]
        self._reservation = None
        # RLIMIT_NPROC counts all of a user's containers, so it serves only on another kernel.
        if settings["tasks"] and _cgroup_file(_MOST_TASKS).strip() == b"%d" % settings["tasks"]:
            self._reservation = _PidReservation()
        self._own_memory = _anonymous_memory() if settings["own_kernel"] else None
        orphans.uses_rlimit_marks = settings["own_kernel"]
        self._counts = _counts()
        self._trees: Trees = {}  # before the latest poll
        self._resize_reservation()

    def watch(self, command: Command, limits: WatchedLimits) -> UsageTally:
        if (counts := _counts()) != self._counts:  # this command did not cause that
            self.poll()
            self._counts = counts
        self._resize_reservation()
        return super().watch(command, limits | {"processes": None} if self._reservation else limits)

    def before_fork(self) -> None:
        self._resize_reservation(coming=_SUBREAPER_AND_CHILD)
        # Threads take a moment to end. A fork before then would use the code's pid slots.
        deadline = monotonic() + _TIME_TO_SHRINK
        while self._reservation and self._reservation.is_shrinking() and monotonic() < deadline:
            os.sched_yield()

    def reaped(self, ending: ExitReport) -> None:
        super().reaped(ending)
        self._resize_reservation()

    def poll(self, just_ended: Command | None = None) -> None:
        if not self._tallies:
            return
        older, self._trees = (self._trees, {each: self._full_tree(each) for each in self._tallies})
        before = {tally: _activity(tally) for tally in self._tallies}
        earlier, self._counts = self._counts, _counts()
        self._scan(just_ended)
        oom_kills, refused_forks = (now - then for now, then in zip(self._counts, earlier))  # noqa: B905
        if not oom_kills and not refused_forks:
            return
        # The counters do not identify the process. An idle command did not cause the event.
        active = [
            tally
            for tally, activity in before.items()
            if tally.command is just_ended or not tally.command.open or _activity(tally) != activity
        ] or [max(before, key=lambda tally: len(tally.tree))]
        if refused_forks:
            for tally in active:
                tally.refused_forks += refused_forks
                tally.command.limits.met("process_limit")
        if oom_kills:
            for tally in self._with_a_process_lost(older, just_ended) or active:
                tally.oom_kills += oom_kills
                tally.command.limits.met("memory_limit")

    def _with_a_process_lost(self, older: Trees, just_ended: Command | None) -> list[UsageTally]:
        """Over two polls, since a kill during the last one's scan is counted only in this one."""
        return [
            tally
            for tally, last in self._trees.items()
            if tally.command is just_ended
            or _has_lost_a_process(last, self._full_tree(tally))
            or _has_lost_a_process(older.get(tally, []), last)
        ]

    def _full_tree(self, tally: UsageTally) -> list[ProcessInfo]:
        """With its subreaper, the only trace of a main process that lived between two polls."""
        subreaper = self._table.get(tally.command.pid)
        return [*tally.tree, subreaper] if subreaper else tally.tree

    def _most_in_use(self) -> float:
        if self._own_memory is None:
            return super()._most_in_use()
        return _anonymous_memory() - self._own_memory

    def _resize_reservation(self, coming: int = 0) -> None:
        if self._reservation:
            subreapers = self._guest.children.values()
            own = coming + sum(1 + each.on_standby for each in subreapers)
            self._reservation.resize(max(self._headroom - own * self._guest.uses_subreapers, 0))


class _PidReservation:
    """Idle threads that take up whatever the guest is not using of its headroom.

    So the kernel refuses the code's forks at exactly `processes`, with any number of subreapers.
    They run no Python: each only waits on one semaphore.
    """

    def __init__(self) -> None:
        self._size = 0
        self._links_at_first = os.stat(_THREADS).st_nlink  # an emulator has threads of its own
        self._semaphore = ctypes.create_string_buffer(64)
        self._attributes = ctypes.create_string_buffer(128)
        libc.function("sem_init", 3)(self._semaphore, 0, 0)
        libc.function("pthread_attr_init", 1)(self._attributes)
        libc.function("pthread_attr_setstacksize", 2)(self._attributes, _STACK)
        libc.function("pthread_attr_setdetachstate", 2)(self._attributes, 1)
        self._wait = ctypes.PyDLL(None).sem_wait
        self._create = libc.function("pthread_create", 4)
        self._post = libc.function("sem_post", 1)

    def resize(self, size: int) -> None:
        if size > self._size:
            self._grow(size)
        elif size < self._size:
            for _ in range(self._size - size):
                self._post(self._semaphore)
            self._size = size

    def is_shrinking(self) -> bool:
        return os.stat(_THREADS).st_nlink - self._links_at_first > self._size

    def _grow(self, size: int) -> None:
        handle = ctypes.create_string_buffer(8)
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, {_signal.SIGCHLD})  # it would end a wait
        while self._size < size:
            if self._create(handle, self._attributes, self._wait, self._semaphore):
                break  # the code took the slot while it was free; the next resize tries again
            self._size += 1
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _activity(tally: UsageTally) -> object:
    # Not resident pages, which the kernel takes from idle processes when memory is short.
    return tally.cpu_time, [(each.identity, each.threads, each.faults) for each in tally.tree]


def _has_lost_a_process(before: list[ProcessInfo], after: list[ProcessInfo]) -> bool:
    """One has gone, or is ending, or was forked and reaped in between."""
    then, now = (
        {each.identity: (each.is_ending(), each.reaped_faults()) for each in tree}
        for tree in (before, after)
    )
    return any(then.get(identity, (False, 0)) != now.get(identity) for identity in then | now)


def _counts() -> tuple[int, int]:
    """How often the kernel has killed for memory, and how often it has refused a fork."""
    return _count(_OOM_KILLS, b"oom_kill"), _count(_REFUSED_FORKS, b"max")


def _count(files: tuple[str, ...], label: bytes) -> int:
    rows = map(bytes.split, _cgroup_file(files).splitlines())
    return next((int(row[1]) for row in rows if row[0] == label), 0)


def _cgroup_file(names: tuple[str, ...]) -> bytes:
    return next(filter(None, (processes.read(f"{_CGROUP}/{name}") for name in names)), b"")


def _anonymous_memory() -> int:
    return processes.kilobytes(processes.read("/proc/meminfo"), b"AnonPages:")
