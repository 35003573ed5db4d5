"""Writing the files, folders and links that the host sends."""

from __future__ import annotations

import errno
import os
import stat

from hutch._guest import loans, wire
from hutch._guest.channel import Exchange
from hutch._guest.disk import BLOCK
from hutch._guest.paths import Root, failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.channel import Channel
    from hutch._guest.disk import Disk
    from hutch._guest.paths import Place
    from hutch._guest.wire import Message

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def _draft_name() -> str:
    return f".hutch-{os.urandom(8).hex()}"


class Draft:
    """A file that takes its name only once it is whole."""

    def __init__(self, place: Place, mode: int | None = None, mtime: float | None = None) -> None:
        self._place = place
        self._mtime = mtime
        self._name = _draft_name()
        try:
            self._mode = (self._mode_to_keep() if mode is None else mode) & 0o777
            self.fd = os.open(self._name, _CREATE, self._mode, dir_fd=place.folder)
        except OSError:
            os.close(place.folder)
            raise

    def _mode_to_keep(self) -> int:
        try:
            mode = self._place.stat().st_mode
        except FileNotFoundError:
            return 0o644
        if stat.S_ISDIR(mode):
            raise failure(errno.EISDIR)
        place = self._place
        if stat.S_ISREG(mode) and not os.access(place.name, os.W_OK, dir_fd=place.folder):
            raise failure(errno.EACCES)  # as writing in place would, though a rename could do it
        return mode

    def write(self, data: bytes) -> None:
        write_all(self.fd, data)

    def commit(self) -> None:
        folder = self._place.folder
        try:
            if self._mode & 0o022:  # which the umask took away
                os.fchmod(self.fd, self._mode)
            if self._mtime is not None:
                os.utime(self.fd, (self._mtime, self._mtime))
            os.rename(self._name, self._place.name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            self.discard()
            raise
        os.close(self.fd)
        os.close(folder)

    def discard(self) -> None:
        os.close(self.fd)
        with self._place as place:
            try:
                os.unlink(self._name, dir_fd=place.folder)
            except OSError:
                pass  # the code got there first


class Unpacking(Exchange):
    """Takes ENTRY frames, each file's followed by its DATA, until END."""

    def __init__(self, channel: Channel, number: int, disk: Disk, request: Message) -> None:
        self._loans = channel.take_descriptors(request["loans"])
        try:
            self._root: Root | None = Root(request["root"])
        except OSError:
            self._end_loans()
            raise
        super().__init__(channel, number)
        self._disk = disk
        self._counted = disk.counts(os.path.join(*request["root"]))
        self._draft: Draft | None = None
        self._path = ""

    def receive(self, kind: int, payload: bytes) -> None:
        try:
            if kind == wire.DATA and self._draft:
                self._reserve(len(payload))
                self._draft.write(payload)
            elif kind == wire.ENTRY:
                self._commit()
                self._begin(wire.decode(payload))
            elif kind == wire.END:
                self._commit()
                self.abandon()
                self.reply({})
            else:
                super().receive(kind, payload)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None
        self.used(payload)

    def obey(self, note: Message) -> None:
        """The host would write the draft's next `size` bytes itself."""
        assert self._draft
        try:
            self._reserve(note["size"])
            loans.lend(self._loans[0], self._draft.fd)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def _end_loans(self) -> None:
        while self._loans:
            os.close(self._loans.pop())

    def abandon(self) -> None:
        self._end_loans()
        if self._draft:
            self._draft.discard()
        if self._root:
            self._root.close()
        self._draft = self._root = None
        self._disk.changed()

    def _reserve(self, size: int) -> None:
        if self._counted:
            self._disk.reserve(size)

    def _begin(self, entry: Message) -> None:
        assert self._root
        self._path, kind = entry["path"], entry["type"]
        self._reserve(BLOCK)
        place = self._root.find(self._path, follow=kind != "symlink", make_parents=True)
        if kind == "file":
            self._draft = Draft(place, entry["mode"], entry["mtime"])
            return
        with place:
            if kind == "directory":
                _make_folder(place)
            else:
                _make_link(place, entry["target"])

    def _commit(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.commit()


def _make_folder(place: Place) -> None:
    try:
        os.mkdir(place.name, dir_fd=place.folder)
    except FileExistsError:
        if not stat.S_ISDIR(place.stat().st_mode):
            raise


def _make_link(place: Place, target: str) -> None:
    draft = _draft_name()
    os.symlink(target, draft, dir_fd=place.folder)
    try:
        os.rename(draft, place.name, src_dir_fd=place.folder, dst_dir_fd=place.folder)
    except OSError:
        os.unlink(draft, dir_fd=place.folder)
        raise
