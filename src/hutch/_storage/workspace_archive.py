"""Writing a tar that is safe to unpack, from files that hostile code made."""

import contextlib
import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from tarfile import TarFile, TarInfo
from typing import IO, Any

from hutch._model.error_text import missing_path, quote
from hutch._model.errors import PolicyError
from hutch._os.sparse_files import data_ranges, with_holes
from hutch._storage.atomic_file import atomic_write
from hutch._storage.folder_walk import is_too_long, open_inside, restore_mode, walk
from hutch._storage.sparse_tar import DataMap, Range, make_sparse

_COMPRESSIONS = {".tar": "", ".tar.gz": "gz", ".tgz": "gz", ".tar.bz2": "bz2", ".tar.xz": "xz"}
_CHUNK = 2**20
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
}


class Archive:
    """Implements `WorkspaceArchive`."""

    def __init__(self, tar: TarFile) -> None:
        self.left_out: list[str] = []
        self._tar = tar
        self._folders = {""}
        self._files: set[str] = set()

    def add(self, member: TarInfo, content: IO[bytes] | None = None) -> None:
        if not (safe := self._sanitize(member)):
            return
        if safe.isreg() and content:
            self._add_content(safe, content, _ranges_without_zeros(content))
        else:
            self._tar.addfile(safe)

    def add_folder(self, path: str) -> None:
        first_names: dict[int, str] = {}
        with contextlib.closing(walk(path)) as entries:
            for folder, name, inside, status in entries:
                member = TarInfo(inside)
                member.type = _TYPES.get(stat.S_IFMT(status.st_mode), tarfile.FIFOTYPE)
                member.mode, member.mtime = status.st_mode, status.st_mtime
                if member.issym():
                    member.linkname = os.readlink(name, dir_fd=folder)
                elif member.isreg() and status.st_ino in first_names:
                    member.type, member.linkname = tarfile.LNKTYPE, first_names[status.st_ino]
                if not (safe := self._sanitize(member)):
                    continue
                if safe.isreg():
                    self._add_file(safe, folder, name)
                    if status.st_nlink > 1:
                        first_names[status.st_ino] = inside
                else:
                    self._tar.addfile(safe)

    def _sanitize(self, member: TarInfo) -> TarInfo | None:
        """A copy with no owner, no special bit and no attribute, which its owner can read."""
        name = posixpath.normpath(member.name)
        if name == ".":
            return None
        safe = TarInfo(name)
        safe.mtime = int(member.mtime)
        safe.mode = member.mode & 0o755 | (0o700 if member.isdir() else 0o600)
        if name == ".." or posixpath.dirname(name) not in self._folders or is_too_long(name):
            self.left_out.append(name)
            return None
        if member.isdir():
            safe.type = tarfile.DIRTYPE
            self._folders.add(name)
        elif member.isreg():
            safe.size = member.size
            self._files.add(name)
        elif member.issym() and _stays_inside(name, member.linkname):
            safe.type, safe.linkname = tarfile.SYMTYPE, member.linkname
        elif member.islnk() and (first := posixpath.normpath(member.linkname)) in self._files:
            safe.type, safe.linkname = tarfile.LNKTYPE, first
        else:
            self.left_out.append(name)
            return None
        return safe

    def _add_file(self, member: TarInfo, folder: int, name: str) -> None:
        fd, mode = open_inside(folder, name, os.O_RDONLY | os.O_NONBLOCK, stat.S_IRUSR)
        with open(fd, "rb", buffering=0) as file:
            restore_mode(fd, mode)
            member.size = os.fstat(fd).st_size
            self._add_content(member, file, list(data_ranges(fd, member.size)))

    def _add_content(self, member: TarInfo, file: IO[bytes], ranges: list[Range]) -> None:
        has_holes = sum(length for _, length in ranges) < member.size
        layout = make_sparse(member, ranges, len(self._files)) if has_holes else b""
        self._tar.addfile(member, io.BufferedReader(_Ranges(layout, file, ranges)))


class _Ranges(io.RawIOBase):
    """Reads as `head`, and then the given parts of a file."""

    def __init__(self, head: bytes, file: IO[bytes], ranges: list[Range]) -> None:
        def chunks() -> Iterator[bytes]:
            for start, length in ranges:
                for offset in range(start, start + length, _CHUNK):
                    file.seek(offset)
                    yield file.read(min(_CHUNK, start + length - offset))

        self._rest = memoryview(head)
        self._chunks = chunks()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _ranges_without_zeros(file: IO[bytes]) -> list[Range]:
    data_map = DataMap()
    while chunk := file.read(_CHUNK):
        for piece in with_holes(chunk):
            data_map.add(piece)
    return data_map.ranges


def check_target(path: str) -> str:
    """Return the compression that `path` asks for."""
    suffix = next((each for each in _COMPRESSIONS if path.lower().endswith(each)), None)
    if os.path.isdir(path):
        raise PolicyError(f"{quote(path)} is a folder; name a file, like 'workspace.tar.gz'")
    if suffix is None:
        raise PolicyError(f"{quote(path)} must end in one of {', '.join(_COMPRESSIONS)}")
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise missing_path("folder", folder)
    return _COMPRESSIONS[suffix]


@contextlib.contextmanager
def writing(path: str) -> Iterator[Archive]:
    """The file is written atomically, at the end of the block."""
    mode: Any = f"w:{check_target(path)}"
    with (
        atomic_write(path) as temp,
        tarfile.open(path, mode, temp.file, encoding="utf-8") as tar,
    ):
        yield Archive(tar)


def _stays_inside(link: str, target: str) -> bool:
    """A ".." after a name is refused, since that name may be another link."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return not target.startswith("/") and ".." not in parts[ups:] and ups <= link.count("/")
