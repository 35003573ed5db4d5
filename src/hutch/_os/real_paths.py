"""Opening a host path that a sandbox may be changing meanwhile."""

from __future__ import annotations

import errno
import os
import stat


def open_real(path: str) -> int:
    """An `O_PATH` descriptor. Raises `OSError` if any part of the absolute path is a link."""
    fd = os.open("/", os.O_PATH)
    try:
        *folders, last = path.split("/")[1:]
        for name, kind in (*((folder, os.O_DIRECTORY) for folder in folders), (last, 0)):
            parent, fd = fd, os.open(name, os.O_PATH | os.O_NOFOLLOW | kind, dir_fd=fd)
            os.close(parent)
        if stat.S_ISLNK(os.fstat(fd).st_mode):
            raise OSError(errno.ELOOP, "it has become a link")
    except OSError as error:
        os.close(fd)
        raise OSError(error.errno, error.strerror, path) from None
    return fd


def identity(path: str) -> list[int]:
    """Its device and inode, which a bind mount keeps."""
    fd = open_real(path)
    status = os.fstat(fd)
    os.close(fd)
    return [status.st_dev, status.st_ino]
