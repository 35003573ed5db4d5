"""Reading and renaming in a folder that the code can write to.

Every call uses its descriptor, so code that is still running cannot redirect it with a symlink.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from hutch._host_folders.git_guard.walk import close_folder, open_folder
from hutch._model.error_text import quote
from hutch._storage.folder_walk import open_inside

LARGEST_FILE = 2**18

_SUFFIX = ".disarmed~"  # no ref can have a "~" in its name, so git never reads such a file
_LONGEST_STEM = 200


class OpenFolder:
    """An open folder. Each change to it adds a line to `log`."""

    def __init__(self, fd: int, path: str, log: list[str]) -> None:
        self.fd, self.path, self._log = fd, path, log

    def status(self, name: str) -> os.stat_result | None:
        if os.access(name, os.F_OK, dir_fd=self.fd, follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError):
                return os.lstat(name, dir_fd=self.fd)
        return None

    def entries(self) -> list[os.DirEntry[str]]:
        with os.scandir(self.fd) as found:
            return list(found)

    @contextlib.contextmanager
    def subfolder(self, name: str) -> Iterator["OpenFolder"]:
        fd, mode = open_folder(self.fd, name)
        try:
            yield OpenFolder(fd, f"{self.path}/{name}", self._log)
        finally:
            close_folder(fd, mode)

    def has_subfolder(self, name: str) -> bool:
        return (status := self.status(name)) is not None and stat.S_ISDIR(status.st_mode)

    def read(self, name: str, limit: int = LARGEST_FILE) -> bytes | None:
        """A file's content. One that cannot be checked is set aside, and then there is none."""
        if not (status := self.status(name)):
            return None
        # Through a hard link, git could be made to write to it.
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or status.st_size > limit:
            self.set_aside(name, "it is a link, too large, or no plain file")
            return None
        fd, mode = open_inside(self.fd, name, os.O_RDONLY, stat.S_IRUSR)
        try:
            with open(fd, "rb", closefd=False) as file:
                return file.read(status.st_size)
        finally:
            close_folder(fd, mode)

    def set_aside(self, name: str, reason: str, replacement: bytes | None = None) -> None:
        original = os.lstat(name, dir_fd=self.fd)
        stem = os.fsdecode(os.fsencode(name)[:_LONGEST_STEM])
        kept = stem + _SUFFIX
        while self.status(kept):
            kept = f"{stem}.{os.urandom(4).hex()}{_SUFFIX}"
        with self._writable():
            os.rename(name, kept, src_dir_fd=self.fd, dst_dir_fd=self.fd)
            path = quote(f"{self.path}/{name}")
            self._log.append(f"disarmed {path} for git: {reason}; it is kept as {quote(kept)}")
            try:
                if replacement is not None:
                    self._create(name, replacement, original)
            except OSError as error:  # a full disk must not keep the rest from being disarmed
                self._log.append(f"cannot put the harmless part back in {path}: {error.strerror}")

    def set_links_aside(self) -> None:
        for entry in self.entries():
            if entry.is_symlink() and not entry.name.endswith(_SUFFIX):
                self.set_aside(entry.name, "it is a link")

    def _create(self, name: str, content: bytes, like: os.stat_result) -> None:
        mode = stat.S_IMODE(like.st_mode) & 0o666
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self.fd)
        try:
            with open(fd, "wb") as file:
                if os.geteuid() == 0:
                    os.fchown(fd, like.st_uid, like.st_gid)
                file.write(content)
        except OSError:
            os.unlink(name, dir_fd=self.fd)  # half a line could mean anything
            raise

    @contextlib.contextmanager
    def _writable(self) -> Iterator[None]:
        mode = stat.S_IMODE(os.fstat(self.fd).st_mode)
        if read_only := not os.access(".", os.W_OK, dir_fd=self.fd):
            os.fchmod(self.fd, mode | stat.S_IWUSR)
        try:
            yield
        finally:
            if read_only:
                os.fchmod(self.fd, mode)
