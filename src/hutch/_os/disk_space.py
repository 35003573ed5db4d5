"""How much room a file system has, and who refused a write."""

from __future__ import annotations

import errno
import os

MARGIN = 2**18  # ext4 adds blocks of its own to a file when it writes it back, minutes later
_LEAST_ROOM = 2**18  # a file system refuses writes a little before its last block
_LEAST_INODES = 32  # a sandbox that ends meanwhile frees a few


class OverLimit(OSError):
    """No room by hutch's own count, whatever the file system has."""

    def __init__(self) -> None:
        super().__init__(errno.ENOSPC, os.strerror(errno.ENOSPC))


def refused_by_file_system(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT) and not isinstance(error, OverLimit)


def room_in(mount: str) -> float:
    status = os.statvfs(mount)
    return 0 if status.f_files and not status.f_favail else status.f_bavail * status.f_frsize


def has_no_room(folder: str) -> bool:
    try:
        status = os.statvfs(folder)
    except OSError:
        return False  # the code has removed it
    no_blocks = status.f_blocks > 0 and status.f_bavail * status.f_frsize < _LEAST_ROOM
    return no_blocks or (status.f_files > 0 and status.f_favail < _LEAST_INODES)


def bytes_used(status: os.statvfs_result) -> int:
    return (status.f_blocks - status.f_bfree) * status.f_frsize
