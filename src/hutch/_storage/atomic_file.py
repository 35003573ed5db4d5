"""Atomic writes of host files.

Each is written to a hidden temp file in the same folder, then renamed. The writer holds an flock
on it, which the kernel drops on exit, so the next writer there can remove stale temp files.
"""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from functools import partial

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.hutch-[0-9a-f]{16}\.partial")
_NAMES_PER_SKIPPED_SWEEP = 128

_sweeps_to_skip: dict[tuple[int, int], int] = {}
"""By folder. Listing a large one for each of many files would take quadratic time."""


class AtomicFile:
    """With a `folder`'s descriptor, `path` is a name in that, which must stay open."""

    def __init__(self, path: str, folder: int | None = None, mode: int = 0o600) -> None:
        self._path, self._folder = path, folder
        parent = os.path.dirname(path)
        _sweep(parent, folder)
        opener = partial(os.open, mode=mode, dir_fd=folder)
        while True:
            self.name = os.path.join(parent, f".hutch-{os.urandom(8).hex()}.partial")
            self.file = open(self.name, "xb", opener=opener)  # noqa: SIM115
            # Until it is locked it looks abandoned, and a sweep may have removed it.
            if _hold(self.file.fileno()):
                return
            self.discard()

    def commit(self) -> None:
        # Closing reports delayed write errors, and the dup keeps the lock until the rename.
        with contextlib.ExitStack() as held:
            if sys.platform != "win32":  # Windows cannot rename an open file
                held.callback(os.close, os.dup(self.file.fileno()))
            self.file.close()
            os.replace(self.name, self._path, src_dir_fd=self._folder, dst_dir_fd=self._folder)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):  # code that shares the folder may have removed it
            os.unlink(self.name, dir_fd=self._folder)


@contextlib.contextmanager
def atomic_write(path: str, folder: int | None = None) -> Iterator[AtomicFile]:
    """A file that only this user can read, and that is on the disk at the end of the block."""
    temp = AtomicFile(path, folder)
    try:
        yield temp
        temp.file.flush()
        os.fsync(temp.file.fileno())
        temp.commit()
    except BaseException:
        temp.discard()
        raise


def _hold(fd: int) -> bool:
    if sys.platform == "win32":  # Windows cannot remove an open file
        return True
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # no locking means no sweeping either
    return os.fstat(fd).st_nlink > 0


def _sweep(parent: str, folder: int | None) -> None:
    place = (parent or os.curdir) if folder is None else folder
    with contextlib.suppress(OSError):  # a folder may be writable and not readable
        status = os.stat(place)
        key = status.st_dev, status.st_ino
        if not (skips := _sweeps_to_skip.pop(key, 0)):
            names = os.listdir(place)
            for name in filter(_NAME.fullmatch, names):
                with contextlib.suppress(OSError):  # it is in use, gone, or another user's
                    _remove_if_abandoned(os.path.join(parent, name), folder)
            skips = len(names) // _NAMES_PER_SKIPPED_SWEEP + 1
        if skips > 1:
            _sweeps_to_skip[key] = skips - 1


def _remove_if_abandoned(path: str, folder: int | None) -> None:
    if not stat.S_ISREG(os.lstat(path, dir_fd=folder).st_mode):
        return
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            held.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.unlink(path, dir_fd=folder)
