"""The OOM killer's order, set by `oom_score_adj`: the code, then hutch's forks, then the guest.

A killed process's memory stays charged while anyone is reading its entries in /proc, as the
watchdog may be. Its subreaper wakes meanwhile and needs a page, so the kernel kills again. With
the forks ranked above the guest, whichever of them needs a page is a better victim than the guest.
"""

from __future__ import annotations

import errno
import os

from hutch._os import libc

_FIRST = 1000

_held: tuple[int, int] | None = None  # the guest's score: a descriptor, and its value


def open_own_score() -> None:
    """For a guest under the same limit as the code. Call it while the guest is still dumpable."""
    global _held
    if (fd := _open_score()) is not None:
        _held = fd, int(os.read(fd, 16))


def fork() -> int:
    """The child inherits its score. To set its own, it would have to be dumpable.

    So for a moment the guest has that score too, but it reads nothing in /proc meanwhile.
    """
    if _held is None:
        return os.fork()
    (fd, own), guest = _held, os.getpid()
    os.write(fd, b"%d" % ((own + _FIRST) // 2))
    try:
        return os.fork()
    finally:
        if os.getpid() == guest:
            os.write(fd, b"%d" % own)


def make_first_victim() -> None:
    """For a process that is becoming the code's, and is dumpable."""
    if (fd := _open_score()) is not None:
        os.write(fd, b"%d" % _FIRST)
        os.close(fd)


class SpawnersScore:
    """While entered, the spawner ranks first, for its program to inherit that."""

    _fd: int | None = None

    def open(self) -> None:
        """Raises `OSError` if it had to stay dumpable, and so is unfit to outlive a command."""
        libc.set_dumpable(True)
        self._fd = _open_score()
        libc.set_dumpable(False)
        if libc.prctl(libc.PR_GET_DUMPABLE):  # a filter keeps the code visible to a watchdog
            raise OSError(errno.EPERM, "it stays dumpable")
        if self._fd is not None:
            self._own = os.read(self._fd, 16)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def __enter__(self) -> None:
        if self._fd is not None:
            os.write(self._fd, b"%d" % _FIRST)

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.write(self._fd, self._own)


def _open_score() -> int | None:
    try:
        return os.open("/proc/self/oom_score_adj", os.O_RDWR)
    except (PermissionError, FileNotFoundError):  # the second on macOS
        return None  # as under Landlock, where a guest that is killed takes nothing else with it
