"""Where a sandbox's folders lie on the host."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from hutch._os.paths import PathAt, Root, open_file, walk
from hutch._wire.sandbox_layout import BLOCK

FUNCTIONS = "/tmp/hutch-host/settings.json"
TMPDIR = "/tmp"
HOME = "/home/sandbox"

_FEW = 4
_SMALL = 2**16


class Layout(NamedTuple):
    """The sandbox's "/" is `top`. Guests may leave links in it that point anywhere on the host."""

    top: str
    workdir: str

    def shown(self) -> set[str]:
        """The folders that guests are given."""
        return {self.workdir, TMPDIR, HOME}

    def on_host(self, path: str) -> str:
        """Safe only to resolve through `Root`. A relative path stays as it is."""
        return self.top + path if path.startswith("/") else path

    def root(self, chain: tuple[str, ...] = ()) -> Root:
        return Root([self.top, *map(self.on_host, chain)])

    def find(self, path: str, *, make_parents: bool = False) -> PathAt:
        with self.root() as root:
            return root.find(self.on_host(path), make_parents=make_parents)

    def read(self, path: str, most: int) -> bytes:
        """The start of a plain file. Raises `OSError`."""
        with self.find(path) as place, open(open_file(place.folder, place.name), "rb") as file:
            return file.read(most)

    def make(self) -> None:
        """Create the folders, and roll back on failure."""
        with contextlib.ExitStack() as undo:
            for folder in ("", *self._own_folders()):
                os.mkdir(self.top + folder)
                undo.callback(os.rmdir, self.top + folder)
            undo.pop_all()

    def empty_quickly(self) -> bool:
        """Empty it, if it holds no more than a small file or two. No guest may be running."""
        own = self._own_folders()
        try:
            for folder in own:  # outermost first, so that each is known to be no link
                with os.scandir(self.top + folder) as entries:
                    for count, entry in enumerate(entries):
                        if f"{folder}/{entry.name}" in own and entry.is_dir(follow_symlinks=False):
                            continue
                        if count >= _FEW or entry.stat(follow_symlinks=False).st_size > _SMALL:
                            return False
                        os.unlink(entry)
                os.utime(self.top + folder)
        except OSError:
            return False
        return True

    def _own_folders(self) -> list[str]:
        """The exposed folders and their ancestors, outermost first."""
        names = [folder.split("/") for folder in self.shown()]
        return sorted({"/".join(each[: n + 1]) for each in names for n in range(1, len(each))})

    def sizes(self) -> Iterator[int]:
        """Each entry's disk usage. Raises `OSError` if it cannot tell."""
        own, linked = set(), set()
        for folder in self._own_folders():
            with contextlib.suppress(OSError):
                own.add(os.lstat(self.top + folder).st_ino)
        fd = os.open(self.top, os.O_RDONLY)
        try:
            for _, _, _, status in walk(fd, ".", paths=False):
                if status.st_ino in own and stat.S_ISDIR(status.st_mode):
                    continue
                yield BLOCK if status.st_ino in linked else size_on_disk(status)
                if status.st_nlink > 1:
                    linked.add(status.st_ino)
        finally:
            os.close(fd)


def size_on_disk(status: os.stat_result) -> int:
    return max(status.st_blocks * 512, BLOCK)
