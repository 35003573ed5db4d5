"""Git's index: the paths that a repository tracks. See gitformat-index(5)."""

import os
import struct
import unicodedata
from collections.abc import Generator, Iterator
from typing import NamedTuple

from hutch._host_folders.git_format.config import Setting

_HEADER = struct.Struct(">4sII")
_EXTENSION = struct.Struct(">4sI")
_EXTENDED = _SKIP_WORKTREE = 0x4000  # one in each of the two sets of flags
_NAME_LENGTH = 0xFFF
_FOLDER, _SUBMODULE = 0o04, 0o16
# Each of the others gives git entries that are not in the plain list.
_PLAIN_EXTENSIONS = {b"TREE", b"REUC", b"UNTR", b"FSMN"}


class IndexEntry(NamedTuple):
    path: bytes
    kind: int
    skips_worktree: bool

    @property
    def is_submodule(self) -> bool:
        return self.kind == _SUBMODULE


class Index:
    """Raises `ValueError` for an invalid index. `settings` are those of its repository."""

    def __init__(self, content: bytes, settings: list[Setting]) -> None:
        self._content = content
        self._hash_size = 32 if dict(settings).get("extensions.objectformat") == "sha256" else 20
        self._extensions: dict[bytes, int] = {}

    def __iter__(self) -> Iterator[IndexEntry]:
        self._extensions.clear()
        try:
            position = yield from self._entries()
            while position < len(self._content) - self._hash_size:
                name, size = _EXTENSION.unpack_from(self._content, position)
                if not name.isalpha() or name in self._extensions:
                    raise ValueError("an extension is damaged")
                self._extensions[name] = position + _EXTENSION.size
                position += _EXTENSION.size + size
        except (struct.error, IndexError):
            raise ValueError("it is cut short") from None

    @property
    def shared_index(self) -> str | None:
        """Once the entries have been read: the file with the rest of them, if it is split."""
        start = self._extensions.get(b"link")
        digest = self._content[start : start + self._hash_size] if start else b""
        return f"sharedindex.{digest.hex()}" if any(digest) else None

    def stays_in_work_tree(self) -> bool:
        """Git trusts its index, and checks out even `../a` or `.git/config`."""
        try:
            is_plain = all(entry.kind != _FOLDER and _is_plain(entry.path) for entry in self)
        except ValueError:
            return False
        return is_plain and self._extensions.keys() <= _PLAIN_EXTENSIONS

    def _entries(self) -> Generator[IndexEntry, None, int]:
        content = self._content
        signature, version, count = _HEADER.unpack_from(content)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("its format is unknown")
        position, path = _HEADER.size, b""
        fixed = struct.Struct(f">24xI12x{self._hash_size}xH")  # times and ids lie between
        for _ in range(count):
            mode, flags = fixed.unpack_from(content, position)
            start, more_flags, prefix = position + fixed.size, 0, b""
            if flags & _EXTENDED:
                start, more_flags = start + 2, int.from_bytes(content[start : start + 2])
            if version == 4:
                start, prefix = self._prefix(start, path)
            end = content.index(b"\0", start)
            path = prefix + content[start:end]
            if len(path) != flags & _NAME_LENGTH:  # git would go by the length
                raise ValueError("a path is damaged, or too long")
            position = end + 1 if version == 4 else position + ((end - position + 8) & ~7)
            yield IndexEntry(path, mode >> 12, bool(more_flags & _SKIP_WORKTREE))
        return position

    def _prefix(self, position: int, previous: bytes) -> tuple[int, bytes]:
        """Version 4 starts a path with how much to drop from the end of the one before."""
        dropped, more = -1, True
        while more:
            byte = self._content[position]
            dropped, more = (dropped + 1) << 7 | byte & 0x7F, byte > 0x7F
            position += 1
            if dropped > len(previous):
                raise ValueError("a path is damaged")
        return position, previous[: len(previous) - dropped]


def _is_plain(path: bytes) -> bool:
    if not path.isascii():  # some file systems ignore invisible characters in a name
        path = os.fsencode("".join(c for c in os.fsdecode(path) if unicodedata.category(c) != "Cf"))
    return {b"", b".", b"..", b".git"}.isdisjoint(path.lower().split(b"/"))
