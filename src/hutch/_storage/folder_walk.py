"""Walking a host folder that hostile code wrote, without following symlinks."""

import errno
import os
import stat
from collections.abc import Generator
from typing import NamedTuple

_LONGEST_PATH = 4095  # longer ones cannot be unpacked, and their names alone could fill a disk
_FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)  # Windows only passes archives on


class _Level(NamedTuple):
    prefix: str
    status: os.stat_result
    names: list[str]
    mode: int | None


def walk(top: str, *, paths: bool = True) -> Generator[tuple[int, str, str, os.stat_result]]:
    """Yield (open folder, name, path from the top, status). One folder is open at a time.

    Depth is bounded by PATH_MAX. Without `paths`, it yields bare names and has no depth limit.
    """
    stack: list[_Level] = []
    folder = -1

    def descend(name: str, prefix: str) -> None:
        nonlocal folder
        inner, mode = open_inside(
            folder if stack else None, name, _FOLDER, stat.S_IRUSR | stat.S_IXUSR
        )
        if stack:
            os.close(folder)
        folder = inner
        stack.append(_Level(prefix, os.fstat(inner), [], mode))
        stack[-1].names.extend(sorted(os.listdir(inner), reverse=True))

    def ascend() -> None:
        nonlocal folder
        inner, mode = folder, stack.pop().mode
        try:
            if stack:
                folder = os.open("..", _FOLDER, dir_fd=inner)
            restore_mode(inner, mode)
        finally:
            os.close(inner)
        if stack and not os.path.samestat(os.fstat(folder), stack[-1].status):
            stack.clear()
            os.close(folder)
            raise OSError(errno.EBUSY, "a folder moved while it was being read", top)

    try:
        descend(top, "")
        while stack:
            if not stack[-1].names:
                ascend()
                continue
            name = stack[-1].names.pop()
            path, status = stack[-1].prefix + name, os.lstat(name, dir_fd=folder)
            yield folder, name, path, status
            if stat.S_ISDIR(status.st_mode) and not is_too_long(path):
                descend(name, f"{path}/" if paths else "")
    finally:
        while stack:
            ascend()


def open_inside(folder: int | None, name: str, flags: int, needed: int) -> tuple[int, int | None]:
    """Open a file or folder, not a symlink, adding `needed` mode bits. Returns any old mode."""
    if not hasattr(os, "O_PATH"):
        return _open_by_name(folder, name, flags, needed)
    pinned = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        mode = os.fstat(pinned).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise OSError(errno.EBUSY, "it changed while it was being read", name)
        proc_path = f"/proc/self/fd/{pinned}"  # by name, a symlink could be swapped in
        if mode & needed == needed:
            return os.open(proc_path, flags), None
        os.chmod(proc_path, stat.S_IMODE(mode) | needed)
        return os.open(proc_path, flags), stat.S_IMODE(mode)
    finally:
        os.close(pinned)


def _open_by_name(folder: int | None, name: str, flags: int, needed: int) -> tuple[int, int | None]:
    """For macOS, which can change a mode without following a link."""
    mode = os.lstat(name, dir_fd=folder).st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        raise OSError(errno.EBUSY, "it changed while it was being read", name)
    if lacks_access := mode & needed != needed:
        os.chmod(name, stat.S_IMODE(mode) | needed, dir_fd=folder, follow_symlinks=False)
    fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    return fd, stat.S_IMODE(mode) if lacks_access else None


def restore_mode(fd: int, mode: int | None) -> None:
    if mode is not None:
        os.fchmod(fd, mode)


def is_too_long(path: str) -> bool:
    return len(os.fsencode(path)) > _LONGEST_PATH
