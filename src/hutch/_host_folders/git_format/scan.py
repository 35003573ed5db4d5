"""Finding the folders that may hold a repository, listing only those that have changed.

A folder's ctime moves whenever a name in it or its mode changes, and no program can set it back.
"""

import os
import stat
import sys
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from hutch._runtime.process_state import PerProcess

_LONGEST_PATH = (4096 if sys.platform == "linux" else 1024) - 300  # with room for a name
_COARSEST_CLOCK_NS = 2 * 10**9
_CACHE_SIZE = 16
# Elsewhere, as on FAT and many FUSE mounts, ctime is a copy of a time that can be set.
_TRUE_CTIME = {b"ext2", b"ext3", b"ext4", b"xfs", b"btrfs", b"zfs", b"f2fs", b"tmpfs", b"overlay"}


class Scan(NamedTuple):
    candidates: list[str]
    """The folders with a `.git` or a `HEAD` in them. No `.git` is searched."""
    unsearched: list[str]
    """Those that are unreadable, or too deep to be reached by a path."""


class _Listing:
    __slots__ = ("is_candidate", "subfolders", "version")

    def __init__(self) -> None:
        self.version: tuple[int, int, int] | None = None
        self.is_candidate = False
        self.subfolders: dict[str, _Listing] = {}

    def refresh(self, path: str) -> None:
        if len(os.fsencode(path)) > _LONGEST_PATH or not os.access(path, os.R_OK | os.X_OK):
            raise PermissionError
        with os.scandir(path) as entries:
            names = [each.name for each in entries if each.is_dir(follow_symlinks=False)]
        known = self.subfolders
        self.subfolders = {name: known.get(name) or _Listing() for name in names if name != ".git"}
        self.is_candidate = _exists(f"{path}/.git") or _exists(f"{path}/HEAD")


def scan(top: str) -> Scan:
    found, can_cache = Scan([], []), _devices_with_true_ctime()
    settled = time.time_ns() - _COARSEST_CLOCK_NS
    root, lock = _cached_listing.value(top)
    with lock:
        pending = [(*os.path.split(top), root)]
        while pending:
            parent, name, listing = pending.pop()
            path = f"{parent.rstrip('/')}/{name}"
            try:
                status = os.lstat(path)
                if not stat.S_ISDIR(status.st_mode):
                    continue
                version = (status.st_dev, status.st_ino, status.st_ctime_ns)
                if listing.version != version:
                    listing.version = None
                    listing.refresh(path)
                    if status.st_ctime_ns < settled and can_cache(status.st_dev):
                        listing.version = version
            except OSError:
                found.unsearched.append(path)
                continue
            if listing.is_candidate:
                found.candidates.append(path)
            if listing.subfolders:
                pending += [(path, *each) for each in listing.subfolders.items()]
    return found


def _new_listing(top: str) -> tuple[_Listing, threading.Lock]:
    return _Listing(), threading.Lock()


# Not inherited by a fork, since another thread may hold one of the locks.
_cached_listing = PerProcess(lambda: lru_cache(maxsize=_CACHE_SIZE)(_new_listing))


def _devices_with_true_ctime() -> Callable[[int], bool]:
    """By exclusion, since a btrfs subvolume has a number that no mount shows."""
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            mounts = [line.split() for line in file]
    except OSError:
        return lambda _: False
    others = {
        os.makedev(*map(int, fields[2].split(b":")))
        for fields in mounts
        if fields[fields.index(b"-") + 1] not in _TRUE_CTIME
    }
    return lambda device: device not in others


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)
