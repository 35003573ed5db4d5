"""How much of `disk` is used: asked of the file system in memory, counted on the host's disk."""

from __future__ import annotations

import errno
import os
from time import monotonic, process_time

from hutch._guest import processes
from hutch._guest.files import empty
from hutch._guest.paths import Root, walk
from hutch._guest.wire import BLOCK as BLOCK, SHARED_MEMORY as SHARED_MEMORY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from hutch._guest.loop import Loop
    from hutch._guest.wire import Message

_TURN = 0.005
_SHORTEST_REST = 0.05
_REST_PER_WORK = 4
_TRIES = 3
_LARGE_FILES = 1024  # how many, at the most, fit within the limit
_LEAST_ROOM = 2**18  # a file system refuses writes a little before its last block
_MARGIN = 2**18  # ext4 adds blocks of its own to a file when it writes it back, minutes later


class OverLimit(OSError):
    """No room by hutch's own count, whatever the file system has."""

    def __init__(self) -> None:
        super().__init__(errno.ENOSPC, os.strerror(errno.ENOSPC))


def refused_by_file_system(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT) and not isinstance(error, OverLimit)


class Disk:
    """A file system in memory, whose size the kernel enforces."""

    def __init__(self, settings: Message) -> None:
        self._folders: list[str] = settings["folders"]
        self._shared_memory: str = settings.get("shared_memory", SHARED_MEMORY)
        self._foreign: list[str] = settings["foreign"]  # the host's, mounted within them
        self._skip = {(status.st_dev, status.st_ino) for status in map(os.lstat, self._foreign)}

    def used(self) -> int:
        return self.in_memory()

    def last_used(self) -> int:
        """As `used`, but never slow."""
        return self.used()

    def in_memory(self) -> int:
        if not self._shared_memory:
            return 0
        status = os.statvfs(self._shared_memory)
        return (status.f_blocks - status.f_bfree) * status.f_frsize

    def full(self) -> bool:
        status = os.statvfs(self._shared_memory)
        return status.f_bavail == 0 or status.f_favail == 0

    def host_is_full(self, refused: bool) -> bool:
        """Whether there is no room to write, although the sandbox is within its limit.

        If the guest's own write was just `refused`, room that has come free since does not count.
        """
        return False

    def closed_to_writes(self) -> bool:
        """Whether a new command must be kept from writing, since the kernel would let it."""
        return False

    def counts(self, path: str) -> bool:
        def within(folders: list[str]) -> bool:
            return any(f"{path}/".startswith(f"{folder}/") for folder in folders)

        return within(self._folders) and not within(self._foreign)

    def reserve(self, size: int) -> None:
        """Account for what the guest is about to write, or raise `OverLimit`."""

    def changed(self) -> None:
        """Something may have been written."""

    def watch(self) -> None:
        """A command is starting."""

    def clear(self) -> None:
        for folder in filter(None, [*self._folders, self._shared_memory]):
            os.chmod(folder, 0o755)
            for name in _own_attributes(folder):
                os.removexattr(folder, name)
            with Root([folder]) as root, root.find(".") as place:
                for _ in empty(place, self._skip):
                    pass


def _own_attributes(folder: str) -> list[str]:
    if not hasattr(os, "listxattr"):
        return []
    try:
        return [name for name in os.listxattr(folder) if name.startswith(("user.", "system."))]
    except OSError:
        return []  # its file system has none


def has_no_room(folder: str) -> bool:
    try:
        status = os.statvfs(folder)
    except OSError:
        return False  # the code has removed it
    no_blocks = status.f_blocks > 0 and status.f_bavail * status.f_frsize < _LEAST_ROOM
    return no_blocks or (status.f_files > 0 and status.f_favail == 0)


class WatchedDisk(Disk):
    """Folders on the host's disk, counted over and over while the code runs."""

    def __init__(
        self,
        settings: Message,
        loop: Loop,
        is_busy: Callable[[], bool],
        on_overflow: Callable[[], None],
    ) -> None:
        super().__init__(settings)
        self._limit: float = settings["limit"] or float("inf")
        self._loop = loop
        self._is_busy = is_busy
        self._on_overflow = on_overflow
        self._count: Iterator[int] | None = None
        self._total = 0
        self._work = 0.0
        self._again = False
        self._used = self.used() if settings["limit"] else 0
        # What is over the limit and not growing may be being cleaned up: let that go on.
        self._tolerated = self._with_margin(self._used)
        self._excused = 0  # what a command found when it started, if the count began before that

    def used(self) -> int:
        self._used = sum(self._sizes())
        return self._used

    def last_used(self) -> int:
        return self._used

    def full(self) -> bool:
        return self._used > self._limit

    def host_is_full(self, refused: bool) -> bool:
        no_room = any(refused or has_no_room(folder) for folder in self._folders_on_host())
        return no_room and self.used() <= self._limit

    def _folders_on_host(self) -> list[str]:
        return self._folders

    def closed_to_writes(self) -> bool:
        if self._used <= self._limit or self.used() <= self._limit:
            return False
        self._excused = self._used
        self._tolerated = max(self._tolerated, self._with_margin(self._used))
        return True

    def reserve(self, size: int) -> None:
        if self._used + size > self._limit and self.used() + size > self._limit:
            raise OverLimit
        self._used += size

    def changed(self) -> None:
        if self._limit != float("inf"):
            self._again = self._count is not None  # a count under way may have passed the change
            self._take_turn()

    def watch(self) -> None:
        if self._limit != float("inf"):
            self._loop.call_later(_SHORTEST_REST, self._take_turn)

    def _take_turn(self) -> None:
        self._loop.cancel(self._take_turn)
        if self._count is None:
            self._count, self._total, self._work = self._sizes(), 0, 0.0
            self._excused = 0
        started, end_of_turn = process_time(), monotonic() + _TURN
        finished = True
        for size in self._count:
            self._total += size
            if monotonic() > end_of_turn:
                finished = False
                break
        self._work += process_time() - started
        if self._total > max(self._limit, self._tolerated):
            self._used, self._tolerated = self._total, self._with_margin(self._total)
            self._on_overflow()
        if not finished:
            self._loop.call_later(0, self._take_turn)
            return
        self._count, self._used = None, self._total
        # Only downward, or growth in small steps would get a new margin with each count.
        self._tolerated = min(self._tolerated, self._with_margin(max(self._total, self._excused)))
        if self._again or self._is_busy():
            self._again = False
            self._loop.call_later(max(_SHORTEST_REST, _REST_PER_WORK * self._work), self._take_turn)

    def _with_margin(self, used: int) -> int:
        return used + _MARGIN if used > self._limit else used

    def _sizes(self) -> Iterator[int]:
        """Steps that add up to what is used."""
        for _ in range(_TRIES):
            counted = 0
            try:
                for size in self._file_sizes():
                    counted += size
                    yield size
                return
            except PermissionError:  # the code closed a folder that the count was in: start over
                yield -counted
            except OSError:
                break
        # Nested too deep, or closed again as fast as it was opened: it could hold anything.
        yield 0 if self._limit == float("inf") else int(self._limit) + 1

    def _file_sizes(self) -> Iterator[int]:
        seen: dict[tuple[int, int], int] = {}
        for status in self._files():
            identity = (status.st_dev, status.st_ino)
            size, counted = max(status.st_blocks * 512, BLOCK), seen.get(identity, 0)
            yield max(size - counted, 0)
            # Any file is met twice if it moves meanwhile, but to remember all takes much memory.
            if status.st_nlink != 1 or size > self._limit / _LARGE_FILES:
                seen[identity] = max(size, counted)

    def _files(self) -> Iterator[os.stat_result]:
        devices = set()
        for folder in self._folders:
            with Root([]) as root, root.find(folder) as place:
                devices.add(place.stat().st_dev)
                for visit in walk(place.folder, place.name, closed="force", skip=self._skip):
                    yield visit[3]
        for process in processes.scan().values():
            yield from (file for file in process.unlinked_files() if file.st_dev in devices)
