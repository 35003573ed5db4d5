"""The disk cache of compiled modules. It holds machine code, so only this user may write it."""

import contextlib
import os
import stat
import sys
from pathlib import Path

from hutch._model.error_text import quote
from hutch._model.errors import BackendUnavailableError
from hutch._storage import data_dirs
from hutch._storage.atomic_file import atomic_write

_VERSION = "v1"  # another version has a folder of its own, and leaves this one alone
LARGEST_FOLDER = 2**30


def private_folder(name: str) -> str:
    """Make the folder, and check that no other user can write in it or put another in its place."""
    try:
        for level in ("", "wasm", f"wasm/{_VERSION}", f"wasm/{_VERSION}/{name}"):
            path = data_dirs.folder(level)  # one by one, or the umask would decide who may write
        if sys.platform != "win32":  # where a profile's access list does this
            _check_private(Path(path))
    except OSError as error:
        raise BackendUnavailableError(
            f"compiled modules cannot be kept in {quote(error.filename)}: {error.strerror}; "
            "set HUTCH_HOME to a folder of your own"
        ) from None
    return path


def _check_private(folder: Path) -> None:
    for each in (folder, *folder.parents):
        status = each.stat()
        # In a sticky folder such as /tmp, others can add names but not replace ours.
        shielded = each != folder and status.st_mode & stat.S_ISVTX
        if status.st_uid not in (0, os.geteuid()):
            problem = "belongs to another user; set HUTCH_HOME to a folder of your own"
        elif _others_can_write(status) and not shielded:
            # What they have put in the folder itself would outlast a change of its mode.
            fix = "remove it" if each == folder else "run `chmod go-w` on it"
            problem = f"can be written by other users; {fix}, or set HUTCH_HOME"
        else:
            continue
        raise BackendUnavailableError(
            f"compiled modules would not be safe in {quote(str(folder))}: "
            f"{quote(str(each))} {problem}"
        )


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group, and a umask that lets it write."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def write_whole(path: str, content: bytes | bytearray) -> None:
    """Write the file atomically, evicting the least recently used files to make room."""
    folder = os.path.dirname(path)
    _trim(folder, LARGEST_FOLDER - len(content))
    with atomic_write(path) as temp:  # after a crash, half of it must not be run
        temp.file.write(content)


def _trim(folder: str, room: int) -> None:
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be trimming too
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                os.remove(path)
