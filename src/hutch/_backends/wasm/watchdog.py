"""Enforcing the limits that wasmtime lacks on a worker, and killing it when its parent dies."""

import os
import resource
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple, NoReturn

import psutil

from hutch._backends.wasm.layout import Layout, size_on_disk
from hutch._backends.wasm.usage_meter import resident
from hutch._model.result import Status
from hutch._os.disk_space import MARGIN
from hutch._os.paths import MAX_DEPTH

MEMORY_SLACK = 16 * 2**20
"""For the guest's stack and tables, and what wasmtime holds on its behalf."""

_POLL_INTERVAL = 0.01
_PAUSE_PER_DISK_SCAN = 4
_ENTRIES_BETWEEN_CHECKS = 256
_GUESTS_FILES = 1024
_OWN_FILES = MAX_DEPTH + 64


class Bounds(NamedTuple):
    memory: int | None = None
    cpu_time: float | None = None
    disk: int | None = None
    layout: Layout | None = None
    disk_before: int = 0
    """Usage at the start. An existing excess is allowed, so the code can delete or rewrite it."""
    timeout: float | None = None
    paused_time: Callable[[], float] = float
    """The seconds spent waiting for the host's functions."""


class Watch(NamedTuple):
    bounds: Bounds
    cpu_time: float
    memory: int
    began: float


def end_worker() -> NoReturn:
    os.killpg(0, signal.SIGKILL)  # with the builder, if there is one
    os._exit(1)


class Watchdog:
    """`poll_forever` runs on the main thread. `on_breach` must end the worker."""

    def __init__(self, parent: int, on_breach: Callable[[Watch, Status], NoReturn]) -> None:
        self._parent = parent
        self._on_breach = on_breach
        self._self = psutil.Process()
        self._active = threading.Event()
        self._watch_lock = threading.Lock()
        self._rlimit_lock = threading.RLock()
        self._watch: Watch | None = None
        self._own_time = 0.0
        self._most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        self._largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._allow_files(_GUESTS_FILES)

    def usage(self, watch: Watch) -> tuple[float, float, int]:
        """The duration, the CPU time and the memory, since `watch` began."""
        with self._spare_files():
            duration, cpu_time = time.monotonic() - watch.began, self._cpu_time() - watch.cpu_time
            return duration, max(cpu_time, 0.0), max(resident(self._self) - watch.memory, 0)

    def _cpu_time(self) -> float:
        """The worker's CPU time, excluding the polling thread's."""
        return time.process_time() - self._own_time

    def watch(self, bounds: Bounds) -> Watch:
        """Start enforcing `bounds`, with usage counted from now."""
        watch = Watch(bounds, self._cpu_time(), resident(self._self), time.monotonic())
        with self._watch_lock:
            self._watch = watch
        soft, hard = self._largest_file
        if bounds.disk is not None:  # one call could otherwise write gigabytes
            most = _room(bounds)
            soft = most if soft == resource.RLIM_INFINITY else min(soft, most)
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        self._active.set()
        return watch

    def unwatch(self) -> None:
        with self._watch_lock:
            self._watch = None
        self._active.clear()
        resource.setrlimit(resource.RLIMIT_FSIZE, self._largest_file)

    def poll_forever(self) -> NoReturn:
        counted, next_count = None, 0.0
        while True:
            self._active.wait()
            time.sleep(_POLL_INTERVAL)
            if not (watch := self._watch):
                continue
            began = time.monotonic()
            with self._spare_files():
                self._check(watch)
                if watch.bounds.disk is not None and (watch is not counted or began >= next_count):
                    if self._disk_exceeds(_room(watch.bounds), watch):
                        self._report_breach(watch, Status.DISK_LIMIT)
                    counted = watch
                    next_count = began + (1 + _PAUSE_PER_DISK_SCAN) * (time.monotonic() - began)

    def check_once_more(self, watch: Watch) -> bool:
        """The guest has ended, perhaps past a limit. Returns whether it has filled the disk."""
        bounds = watch.bounds
        with self._spare_files():  # take its lock before `_watch_lock`, as `poll_forever` does
            if bounds.cpu_time is not None and self._cpu_time() - watch.cpu_time > bounds.cpu_time:
                self._report_breach(watch, Status.CPU_LIMIT)
            self._check_memory(watch)
            if bounds.disk is None or not self._disk_exceeds(bounds.disk - 1, watch):
                return False
            if self._disk_exceeds(_room(bounds), watch):
                self._report_breach(watch, Status.DISK_LIMIT)
        return True

    def _check(self, watch: Watch) -> None:
        if threading.current_thread() is threading.main_thread():
            self._own_time = time.thread_time()
        if os.getppid() != self._parent:
            end_worker()
        self._check_memory(watch)
        cpu_time, worked = watch.bounds.cpu_time, self._cpu_time() - watch.cpu_time
        if cpu_time is not None and worked > cpu_time:
            self._report_breach(watch, Status.CPU_LIMIT)
        elapsed = time.monotonic() - watch.began - watch.bounds.paused_time()
        if watch.bounds.timeout is not None and max(elapsed, worked) > watch.bounds.timeout:
            self._report_breach(watch, Status.TIMEOUT)

    def _check_memory(self, watch: Watch) -> None:
        memory = watch.bounds.memory
        if memory is not None and resident(self._self) - watch.memory > memory + MEMORY_SLACK:
            self._report_breach(watch, Status.MEMORY_LIMIT)

    def _report_breach(self, watch: Watch, why: Status) -> None:
        with self._watch_lock:
            if self._watch is watch:  # and not a later guest
                self._on_breach(watch, why)

    def _disk_exceeds(self, room: int, watch: Watch) -> bool:
        assert watch.bounds.layout
        try:
            for count, size in enumerate(
                chain(_unlinked_file_sizes(), watch.bounds.layout.sizes()), 1
            ):
                if (room := room - size) < 0:
                    return True
                if count % _ENTRIES_BETWEEN_CHECKS == 0:
                    self._check(watch)
        except OSError:
            return True  # usage is unknown, so assume the worst
        return False

    @contextmanager
    def _spare_files(self) -> Iterator[None]:
        """Raise RLIMIT_NOFILE, so the watchdog can open files when the guest is at its limit."""
        with self._rlimit_lock:
            self._allow_files(_GUESTS_FILES + _OWN_FILES)
            try:
                yield
            finally:
                self._allow_files(_GUESTS_FILES)

    def _allow_files(self, count: int) -> None:
        most = self._most_files
        if most != resource.RLIM_INFINITY:
            count -= max(_GUESTS_FILES + _OWN_FILES - most, 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(count, 64), most))


def _room(bounds: Bounds) -> int:
    assert bounds.disk is not None
    return bounds.disk_before + MARGIN if bounds.disk_before > bounds.disk else bounds.disk


def _unlinked_file_sizes() -> Iterator[int]:
    """Sizes of files that were unlinked while open, which still use disk space."""
    sizes = {}
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                sizes[status.st_ino] = size_on_disk(status)
    yield from sizes.values()
