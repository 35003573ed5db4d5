"""Writing the files, folders and links that the host sends."""

from __future__ import annotations

import errno
import os
import stat
from time import time

from hutch._guest import holes, loans, wire
from hutch._guest.channel import Exchange
from hutch._guest.disk import BLOCK, OverLimit, refused_by_file_system
from hutch._guest.paths import Neighbours, Root, failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch._guest.channel import Channel
    from hutch._guest.disk import Disk
    from hutch._guest.paths import Place
    from hutch._guest.wire import Message

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_DRAFT = ".hutch-"
_DRAFT_DIGITS = 16
_ABANDONED_AFTER = 3600  # seconds; a lock would not be seen from another VM that has the folder

_swept: set[tuple[str, ...]] = set()


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def _draft_name() -> str:
    return _DRAFT + os.urandom(_DRAFT_DIGITS // 2).hex()


def _is_draft(name: str) -> bool:
    digits = name[len(_DRAFT) :]
    is_number = len(digits) == _DRAFT_DIGITS and not digits.strip("0123456789abcdef")
    return is_number and name.startswith(_DRAFT)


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

    def sweep_folder(self) -> None:
        """Remove the drafts that killed guests left beside this one."""
        try:
            fd = os.open(".", _FOLDER, dir_fd=self._place.folder)
        except OSError:
            return  # it may be written to, but not read
        try:
            for name in filter(_is_draft, os.listdir(fd)):
                if time() - os.lstat(name, dir_fd=fd).st_mtime > _ABANDONED_AFTER:
                    os.unlink(name, dir_fd=fd)
        except OSError:
            pass  # the next sandbox tries again
        finally:
            os.close(fd)

    def commit(self) -> None:
        folder = self._place.folder
        try:
            if self._mode & 0o022:  # which the umask took away
                os.fchmod(self.fd, self._mode)
            os.rename(self._name, self._place.name, src_dir_fd=folder, dst_dir_fd=folder)
            if self._mtime is not None:  # only now, or the draft could look abandoned
                os.utime(self.fd, (self._mtime, self._mtime))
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


class Writer:
    """Writes entries below `root`, which stays its caller's to close."""

    def __init__(self, root: Root, reserve: Callable[[int], None]) -> None:
        self.path = ""
        """The entry under way."""
        self.draft: Draft | None = None
        self._root = root
        self._neighbours = Neighbours(root)
        self._reserve = reserve
        self._folders: list[Message] = []

    def begin(self, entry: Message) -> None:
        self._commit()
        self.path, kind, twin = entry["path"], entry["type"], entry["twin"]
        is_link = kind == "symlink" or twin is not None
        try:
            self._reserve(BLOCK)
        except OverLimit:
            if not self._is_file():  # emptying one is a way to make room
                raise
        if kind == "file" and not is_link:
            self.draft = Draft(self._neighbours.find(self.path), entry["mode"], entry["mtime"])
            return
        self._neighbours.forget()  # a new link may change where a path leads
        with self._root.find(self.path, follow=not is_link, make_parents=True) as place:
            if twin is not None:
                with self._root.find(twin, follow=False) as first:
                    _make_twin(place, first)
            elif kind == "directory":
                _make_folder(place)
                if entry["mode"] is not None or entry["mtime"] is not None:
                    self._folders.append(entry)
            else:
                _make_link(place, entry["target"], entry["mtime"])

    def _is_file(self) -> bool:
        try:
            with self._root.find(self.path) as place:
                return stat.S_ISREG(place.stat().st_mode)
        except OSError:
            return False

    def write(self, data: bytes) -> None:
        assert self.draft
        self._reserve(len(data))
        self.draft.write(data)

    def skip(self, length: int) -> None:
        """Leave a hole."""
        assert self.draft
        try:
            holes.append_hole(self.draft.fd, length)
        except OSError as error:
            is_too_long = error.errno in (errno.EFBIG, errno.EINVAL)  # for this file system
            raise OverLimit if is_too_long else error from None

    def finish(self) -> None:
        """Folders come last, and inner ones first: their mode may close them."""
        self._commit()
        for entry in reversed(self._folders):
            self.path = entry["path"]
            with self._root.find(self.path) as place:
                _settle_folder(place, entry["mode"], entry["mtime"])

    def discard(self) -> None:
        """Also after `finish`, to close what is open."""
        self._neighbours.forget()
        draft, self.draft = self.draft, None
        if draft:
            draft.discard()

    def _commit(self) -> None:
        draft, self.draft = self.draft, None
        if draft:
            draft.commit()


class Unpacking(Exchange):
    """Takes ENTRY frames, each file's followed by its DATA and holes, until END."""

    def __init__(self, channel: Channel, number: int, disk: Disk, request: Message) -> None:
        self._loans = channel.take_descriptors(request["loans"])
        try:
            root = Root(request["root"])
        except OSError:
            self._end_loans()
            raise
        super().__init__(channel, number)
        self._root: Root | None = root
        self._root_path: tuple[str, ...] = tuple(request["root"])
        self._disk = disk
        self._counted = disk.counts(os.path.join(*request["root"]))
        self._writer = Writer(root, self._reserve)

    def receive(self, kind: int, payload: bytes) -> None:
        try:
            if kind == wire.DATA and self._writer.draft:
                self._writer.write(payload)
            elif kind == wire.ENTRY:
                self._take(wire.decode(payload))
            elif kind == wire.END:
                self._writer.finish()
                self.abandon()
                self.reply({})
            else:
                super().receive(kind, payload)
        except OSError as error:
            raise self._explained(error) from None
        self.used(payload)

    def _take(self, entry: Message) -> None:
        if "hole" in entry:
            self._writer.skip(entry["hole"])
            return
        self._writer.begin(entry)
        folder = (*self._root_path, os.path.dirname(entry["path"]))
        if self._writer.draft and folder not in _swept:
            _swept.add(folder)
            self._writer.draft.sweep_folder()

    def obey(self, note: Message) -> None:
        """The host would write the draft's next `size` bytes itself."""
        assert self._writer.draft
        try:
            self._reserve(note["size"])
            loans.lend(self._loans[0], self._writer.draft.fd)
        except OSError as error:
            raise self._explained(error) from None

    def _explained(self, error: OSError) -> OSError:
        is_hosts = refused_by_file_system(error) and (
            not self._counted or (not self._disk.full() and self._disk.host_is_full(True))
        )
        reason = wire.HOST_IS_FULL if is_hosts else error.strerror
        return OSError(error.errno, reason, self._writer.path)

    def _end_loans(self) -> None:
        while self._loans:
            os.close(self._loans.pop())

    def abandon(self) -> None:
        self._end_loans()
        self._writer.discard()
        if self._root:
            self._root.close()
        self._root = None
        self._disk.changed()

    def _reserve(self, size: int) -> None:
        if self._counted:
            self._disk.reserve(size)


def _make_folder(place: Place) -> None:
    try:
        os.mkdir(place.name, dir_fd=place.folder)
    except FileExistsError:
        if not stat.S_ISDIR(place.stat().st_mode):
            raise


def _settle_folder(place: Place, mode: int | None, mtime: float | None) -> None:
    fd = os.open(place.name, _FOLDER, dir_fd=place.folder)
    try:
        if mtime is not None:
            os.utime(fd, (mtime, mtime))
        if mode is not None:
            os.fchmod(fd, mode & 0o777)
    finally:
        os.close(fd)


def _make_twin(place: Place, first: Place) -> None:
    folders = {"src_dir_fd": first.folder, "dst_dir_fd": place.folder}
    os.link(first.name, place.name, **folders, follow_symlinks=False)


def _make_link(place: Place, target: str, mtime: float | None) -> None:
    draft = _draft_name()
    os.symlink(target, draft, dir_fd=place.folder)
    try:
        if mtime is not None:
            os.utime(draft, (mtime, mtime), dir_fd=place.folder, follow_symlinks=False)
        os.rename(draft, place.name, src_dir_fd=place.folder, dst_dir_fd=place.folder)
    except OSError:
        os.unlink(draft, dir_fd=place.folder)
        raise
