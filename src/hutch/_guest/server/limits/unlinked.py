"""Files and shared memory that have no name, and that the guest cannot open to measure.

Without privilege, /proc gives a mapping's range but not what lies behind it, and gives only a
count of the descriptors in transit on a socket. So these are bounded, not measured.
"""

from __future__ import annotations

import os

from hutch._os import libc, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable

    from hutch._os.processes import MappedFile, ProcessInfo

    Extents = dict[Hashable, int | None]  # how far each is mapped; None if unknown

_PAGE = os.sysconf("SC_PAGE_SIZE")

_shared_memory_device: int | None = None


def extents(process: ProcessInfo, wanted: Callable[[MappedFile], bool]) -> Extents:
    """The unlinked objects that a process keeps alive without an open descriptor."""
    found: Extents = dict.fromkeys(("in transit", inode) for inode in process.files_in_transit())
    if process.is_hidden():
        found[process.identity] = None
    for mapping in filter(wanted, process.unlinked_mappings()):
        found[mapping.inode] = max(mapping.end, found.get(mapping.inode) or 0)
    return found


def merged(all_extents: Iterable[Extents]) -> Extents:
    found: Extents = {}
    for each in all_extents:
        for key, extent in each.items():
            found[key] = extent and max(extent, found.get(key) or 0)
    return found


class FaultsAndWrites:
    """Bytes that the sandbox's processes have faulted in and have written, so far."""

    def __init__(self) -> None:
        self.faulted = self.written = 0
        self._last: dict[tuple[int, int], tuple[int, int]] = {}

    def update(self, table: Iterable[ProcessInfo]) -> None:
        now = {each.identity: (each.faults * _PAGE, each.written()) for each in table}
        for identity, (faulted, written) in now.items():
            faulted_before, written_before = self._last.get(identity, (0, 0))
            self.faulted += max(faulted - faulted_before, 0)
            self.written += max(written - written_before, 0)
        self._last = now


class UnlinkedEstimate:
    """The least of three bounds on what such objects hold, each of which alone is far too high.

    They hold no more than their size, than the code has touched or written since they appeared,
    and than the host's use has grown by. What was measured in other ways is taken off the last two.
    """

    def __init__(self, on_host: int) -> None:
        self._sizes: dict[Hashable, int] = {}
        self._host = self._least_host = on_host
        self._filled = self._first_touched = 0

    def update(
        self, found: Extents, *, measured: int, on_host: int, touched: int, filled: int
    ) -> int:
        """`filled` is the part of `touched` that may have gone to what is no longer mapped."""
        host, filled, touched = on_host - measured, filled - measured, touched - measured
        unexplained = max(min(host - self._host, filled - self._filled), 0)
        self._host, self._filled = host, filled
        # One may be larger than what is mapped of it, but only by what went missing as it appeared.
        unsized = [key for key, extent in found.items() if extent is None or key not in self._sizes]
        sizes = {key: self._sizes.get(key, 0) for key in found}
        for key in unsized:
            sizes[key] += unexplained // len(unsized)
        self._sizes = {key: max(sizes[key], extent or 0) for key, extent in found.items()}
        self._least_host = min(self._least_host, host) if found else host
        self._first_touched = self._first_touched if found else touched
        bounds = sum(self._sizes.values()), touched - self._first_touched, host - self._least_host
        return max(min(bounds), 0)


def shared_memory_device() -> int:
    """The kernel's own file system, behind memfds, shared anonymous memory and System V's."""
    global _shared_memory_device
    if _shared_memory_device is None:
        probe = libc.memfd_create("probe")
        _shared_memory_device = os.fstat(probe).st_dev
        os.close(probe)
    return _shared_memory_device


def shared_memory_on_host() -> int:
    return processes.kilobytes(processes.read("/proc/meminfo"), b"Shmem:")
