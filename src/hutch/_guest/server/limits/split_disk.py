"""A disk whose folders are separate file systems, which is all that a container engine offers."""

from __future__ import annotations

import os

from hutch._guest.server.limits.watched_disk import WatchedDisk
from hutch._os.disk_space import bytes_used, room_in
from hutch._wire.sandbox_layout import BLOCK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch._guest.server.limits.disk import Writers
    from hutch._wire.settings import DiskSettings

# Code that fills one folder is to get ENOSPC, not be killed because its script lies in another.
_SLACK = 256 * 1024


class SplitDisk(WatchedDisk):
    """The kernel holds each folder that is in memory to the limit, and this watches their sum."""

    def __init__(self, settings: DiskSettings, writers: Writers) -> None:
        self._in_memory: list[str] = settings["mounts_in_memory"]
        folders = settings["folders"]
        self._kernel_counts = all(
            folder in self._in_memory and os.statvfs(folder).f_files for folder in folders
        )
        limit = settings["limit"] and settings["limit"] + _SLACK
        super().__init__(settings | {"limit": limit}, writers)
        for folder in folders:  # one within another is counted and cleared by itself
            if any(folder.startswith(f"{outer}/") for outer in folders):
                status = os.lstat(folder)
                self._skip.add((status.st_dev, status.st_ino))

    def in_memory(self) -> int:
        return sum(map(bytes_used, map(os.statvfs, self._in_memory)))

    def last_used(self) -> int:
        return sum(self._sizes()) if self._kernel_counts else super().last_used()

    def full(self) -> bool:
        return super().full() or self.refuses_writes()

    def _room_in_memory(self) -> float:
        return min(map(room_in, self._in_memory), default=float("inf"))

    def _folders_on_host(self) -> list[str]:
        return [folder for folder in self._folders if folder not in self._in_memory]

    def _sizes(self) -> Iterator[int]:
        if not self._kernel_counts:
            yield from super()._sizes()
            return
        for status in map(os.statvfs, self._folders):
            yield max(bytes_used(status), (status.f_files - status.f_ffree - 1) * BLOCK)
