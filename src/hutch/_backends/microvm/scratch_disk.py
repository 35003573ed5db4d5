"""A `disk` that is too large for memory: a file system in a sparse file without a name."""

import os
import subprocess
import tempfile

from hutch._launch.spawned import wrapper
from hutch._model.error_text import quote
from hutch._model.errors import BackendError
from hutch._storage import data_dirs

_METADATA_OVERHEAD = 64 * 2**20
_LARGEST = 2**40
_LAYOUT_OPTIONS = ("-b", "4096", "-i", "4096")  # one inode for each block
_FAST_MKFS_OPTIONS = (
    *("-O", "^has_journal,^resize_inode,sparse_super2", "-m", "0"),
    *("-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0"),
)


def find_mkfs() -> str:
    return wrapper.find("mkfs.ext4", "e2fsprogs")


def create(limit: int | None) -> int:
    """Its size is a hard cap a little above `limit`, which the watchdog enforces. Blocks."""
    folder = data_dirs.folder("scratch")
    host = os.statvfs(folder)
    most = min(host.f_blocks * host.f_frsize, _LARGEST)
    with tempfile.TemporaryFile(dir=folder) as file:
        fd = file.fileno()
        file.truncate(min(limit + limit // 4 + _METADATA_OVERHEAD, most) if limit else most)
        os.fchmod(fd, 0o666)  # QEMU may be another user, and opens it anew through its descriptor
        command = [find_mkfs(), "-qF", *_LAYOUT_OPTIONS, *_FAST_MKFS_OPTIONS, f"/proc/self/fd/{fd}"]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=[fd], errors="replace"
        )
        if done.returncode:
            raise BackendError(
                f"cannot make a disk in {quote(folder)}: {quote(done.stderr.strip())}; "
                "make room there, or keep disk within 256m"
            )
        return os.dup(fd)
