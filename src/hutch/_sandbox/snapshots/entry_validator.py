"""The rules for a copy of a workspace, whether a guest sent it or a snapshot holds it."""

import math

from hutch._model.error_text import quote
from hutch._model.operations import Entry
from hutch._model.sizes import format_size
from hutch._sandbox.files.download import is_plain_path
from hutch._sandbox.options import LONGEST_NAME
from hutch._wire.sandbox_layout import BLOCK

_MAX_PATH = 4095
_MAX_DEPTH = 256
_SPARE_ENTRIES = 64  # as a disk in memory has, so that a full one can still be copied
_RANGES_PER_ENTRY = BLOCK // 1024  # the smallest blocks that a file system has
_MAX_FILE = 2**63 - 1
_MAX_MTIME = 2**40  # seconds either side of 1970; the kernel's calls take that everywhere


class InvalidCopy(Exception):
    """Its message is the end of a sentence about the copy."""


class CopyTooLarge(InvalidCopy):
    pass


class EntryValidator:
    """Each entry must follow its own folder, and be the only one of its name.

    So nothing is ever written through a link, wherever that leads.
    """

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self._size = self._ranges = 0
        self._types: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._types)

    def admit(self, entry: Entry) -> None:
        if problem := self._problem(entry):
            raise InvalidCopy(f"has {quote(entry.path)}, which {problem}")
        self._types[entry.path] = "twin" if entry.twin else entry.type
        if self._max_bytes is not None and len(self) > (most := _max_entries(self._max_bytes)):
            raise CopyTooLarge(
                f"holds more than the {most} files that fit in {format_size(self._max_bytes)}"
            )

    def admit_data(self, size: int) -> None:
        """Count content that takes disk space. Holes take none."""
        self._size += size
        if self._max_bytes is not None and self._size > self._max_bytes:
            raise CopyTooLarge(f"holds more than {format_size(self._max_bytes)}")

    def admit_ranges(self, count: int) -> None:
        """Parts of a sparse file. A map of them takes memory, however little data they have."""
        self._ranges += count
        if self._max_bytes is not None and self._ranges > _RANGES_PER_ENTRY * _max_entries(
            self._max_bytes
        ):
            raise CopyTooLarge(f"has more holes than fit in {format_size(self._max_bytes)}")

    def _problem(self, entry: Entry) -> str | None:
        path = entry.path
        folder, _, name = path.rpartition("/")
        if not is_plain_path(path):
            return "is not a plain path within the workspace"
        if not _fits(path, _MAX_PATH) or not _fits(name, LONGEST_NAME):
            return "is too long a name"
        if folder.count("/") + 1 >= _MAX_DEPTH:
            return f"is nested more than {_MAX_DEPTH} deep"
        if folder and self._types.get(folder) != "directory":
            return "is not in a folder that came before it"
        if path in self._types:
            return "comes twice"
        if not 0 <= entry.size <= _MAX_FILE or not math.fabs(entry.mtime or 0) < _MAX_MTIME:
            return "has an impossible size or time"
        if entry.type == "symlink" and not (entry.target and _fits(entry.target, _MAX_PATH)):
            return "is a link without a usable target"
        if entry.twin is not None and (entry.type, self._types.get(entry.twin)) != ("file", "file"):
            return "is a hard link to no file that came before it"
        return None


def _max_entries(max_bytes: int) -> int:
    return max_bytes // BLOCK + _SPARE_ENTRIES


def content_size(entry: Entry) -> int:
    """How many bytes follow it, holes included."""
    return entry.size if entry.type == "file" and entry.twin is None else 0


def _fits(text: str, limit: int) -> bool:
    try:
        return "\0" not in text and len(text.encode(errors="surrogateescape")) <= limit
    except UnicodeEncodeError:
        return False
