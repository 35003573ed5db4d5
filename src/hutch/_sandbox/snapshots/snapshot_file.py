"""The snapshot format, which docs/snapshots.md describes. All of this blocks.

`tarfile` makes and parses single headers here, but does not walk the archive: it takes a damaged
header for the end, and reads an extended one whole, whatever size that claims.
"""

import gzip
import hashlib
import json
import os
import tarfile
import tempfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from tarfile import BLOCKSIZE, TarInfo
from typing import IO, Any, cast

from hutch._model.error_text import missing_path, quote
from hutch._model.errors import PathError, PolicyError
from hutch._model.operations import Entry, EntryType, Item
from hutch._os.sparse_files import with_holes
from hutch._sandbox.files.destinations import open_destination
from hutch._sandbox.files.upload import BATCH
from hutch._sandbox.snapshots.entry_validator import (
    CopyTooLarge,
    EntryValidator,
    InvalidCopy,
    content_size,
)
from hutch._storage import sparse_tar
from hutch._storage.atomic_file import atomic_write

VERSION = 2

_MANIFEST = "hutch-snapshot.json"
_FILES = "workspace/"
_TRAILER = "end.json"
_END = bytes(2 * BLOCKSIZE)
_MAX_JSON_SIZE = 2**20
_MAX_EXTENSION = 16 * 1024  # a path and a link's target, with room to spare
_MAX_PADDING = 2**20
_GZIP = b"\x1f\x8b"
_TYPES: dict[bytes, EntryType] = {
    tarfile.REGTYPE: "file",
    tarfile.LNKTYPE: "file",
    tarfile.DIRTYPE: "directory",
    tarfile.SYMTYPE: "symlink",
}
_FLAGS = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE}


def check_target(path: str) -> None:
    if os.path.islink(path):  # which a sandbox may have left there
        raise PathError(f"{quote(path)} is a link; remove it, or name the file that it leads to")
    if os.path.exists(path) and not os.path.isfile(path):
        raise PolicyError(f"{quote(path)} is not a plain file; name one, like 'state.tar'")
    if path.lower().endswith((".bz2", ".xz", ".zst", ".zip")):
        raise PolicyError(f"a snapshot cannot be {quote(path)}; end its name in .tar or .tar.gz")
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise missing_path("folder", folder)


class SnapshotWriter:
    """Takes entries that an `EntryValidator` has accepted, each with exactly its content."""

    def __init__(self, path: str, packages: Iterable[str], shared: Iterable[str] = ()) -> None:
        self._digest = hashlib.sha256()
        self._padding = self._sparse_files = 0
        self._waiting: TarInfo | None = None
        """A header, until the content shows whether the file is sparse, or else has all come."""
        self._spool: _Spool | None = None
        with ExitStack() as opened:
            folder, name = None, path
            if os.supports_dir_fd:  # not Windows
                folder = open_destination(os.path.dirname(path), shared)
                name = os.path.basename(path)
                opened.callback(os.close, folder)
            temp = opened.enter_context(atomic_write(name, folder))
            self.temp_path = os.path.join(os.path.dirname(path), os.path.basename(temp.name))
            self._file: IO[bytes] = temp.file
            if path.lower().endswith((".gz", ".tgz")):
                packed = gzip.GzipFile("", "wb", compresslevel=6, fileobj=self._file)
                self._file = cast(IO[bytes], opened.enter_context(packed))
            self._write_manifest(list(packages))
            self._opened = opened.pop_all()

    def take(self, items: Iterable[Item]) -> None:
        for item in items:
            if isinstance(item, Entry):
                self._write_waiting()
                self._waiting = _member_for(item)
            elif self._spool or isinstance(item, int):
                self._spool = self._spool or _Spool()
                self._spool.add(item)
            else:
                self._write_waiting()
                self._write(item)

    def commit(self) -> None:
        with self._opened:
            self._write_waiting()
            self._write_header(_plain_member(_TRAILER, len(_trailer(self._digest.hexdigest()))))
            self._write(_trailer(self._digest.hexdigest()) + bytes(self._padding) + _END)

    def discard(self, why: BaseException) -> None:
        if self._spool:
            self._spool.data.close()
        self._opened.__exit__(type(why), why, None)

    def _write_manifest(self, packages: list[str]) -> None:
        manifest = {"version": VERSION, "packages": packages, "sha256": _digest_of(packages)}
        content = json.dumps(manifest).encode()
        self._write_header(_plain_member(_MANIFEST, len(content)))
        self._write(content)

    def _write_waiting(self) -> None:
        member, spool, self._waiting, self._spool = self._waiting, self._spool, None, None
        if member and spool:
            with spool.data as data:
                self._sparse_files += 1
                layout = sparse_tar.make_sparse(member, spool.ranges, self._sparse_files)
                self._write_header(member)
                self._write(layout)
                data.seek(0)
                for piece in iter(partial(data.read, BATCH), b""):
                    self._write(piece)
        elif member:
            self._write_header(member)

    def _write_header(self, member: TarInfo) -> None:
        self._write(bytes(self._padding) + member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        self._padding = -member.size % BLOCKSIZE

    def _write(self, data: bytes) -> None:
        self._digest.update(data)
        self._file.write(data)


class _Spool(sparse_tar.DataMap):
    """Holds a sparse file's data, since the map of it must be written first."""

    def __init__(self) -> None:
        super().__init__()
        self.data = tempfile.SpooledTemporaryFile(BATCH)  # noqa: SIM115

    def add(self, piece: bytes | int) -> None:
        super().add(piece)
        if isinstance(piece, bytes):
            self.data.write(piece)


def _trailer(digest: str) -> bytes:
    return json.dumps({"sha256": digest}).encode()


def _digest_of(packages: list[str]) -> str:
    """The manifest has one of its own, as it is acted on before the rest is read."""
    return hashlib.sha256("\n".join(packages).encode(errors="surrogatepass")).hexdigest()


def _plain_member(name: str, size: int) -> TarInfo:
    member = TarInfo(name)
    member.size = size
    return member


def _member_for(entry: Entry) -> TarInfo:
    member = TarInfo(_FILES + entry.path)
    member.type, member.linkname = _FLAGS[entry.type], entry.target or ""
    if entry.twin:
        member.type, member.linkname = tarfile.LNKTYPE, _FILES + entry.twin
    member.size, member.mtime = content_size(entry), entry.mtime or 0
    usual = 0o644 if entry.type == "file" else 0o755
    member.mode = usual if entry.mode is None else entry.mode & 0o777
    return member


def read_packages(path: str) -> tuple[str, ...]:
    with _reading(path) as reader:
        return reader.manifest()


def read_items(
    path: str, packages: tuple[str, ...], max_bytes: int | None, longest: int | None
) -> Generator[Item]:
    """Only a generator that reaches its end has yielded a sound snapshot.

    Its data must fit in `max_bytes`. Version 1 stores holes as zeros; `longest` bounds that total.
    """
    with _reading(path) as reader:
        if reader.manifest() != packages:
            raise InvalidCopy("was replaced after the sandbox was made")
        yield from reader.items(EntryValidator(max_bytes), EntryValidator(longest))


@contextmanager
def _reading(path: str) -> Iterator["_Reader"]:
    if not os.path.exists(path):
        raise missing_path("snapshot", path)
    if not os.path.isfile(path):
        raise PolicyError(f"snapshot {quote(path)} must be a file that `box.snapshot` wrote")
    refusal = f"snapshot {quote(path)} %s; %s"
    again = "use a whole one that `box.snapshot` wrote"
    try:
        with open(path, "rb") as file:
            is_packed = file.peek(len(_GZIP)).startswith(_GZIP)
            yield _Reader(cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file)
    except CopyTooLarge as error:
        raise PolicyError(refusal % (error, "raise disk=")) from None
    except _TooNew as error:
        raise PolicyError(refusal % (error, "upgrade hutch")) from None
    except InvalidCopy as error:
        raise PolicyError(refusal % (error, again)) from None
    except EOFError:
        raise PolicyError(refusal % ("is cut short", again)) from None
    except (tarfile.HeaderError, gzip.BadGzipFile, zlib.error, ValueError, RecursionError):
        raise PolicyError(refusal % ("is damaged, or is no tar file", again)) from None


class _TooNew(InvalidCopy):
    pass


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._version = VERSION
        self._digest = hashlib.sha256()
        self._crc = 0

    def manifest(self) -> tuple[str, ...]:
        if (member := self._member()).name != _MANIFEST:
            raise InvalidCopy(f"does not begin with {_MANIFEST}")
        manifest = self._read_json(member)
        version, packages = manifest.get("version"), manifest.get("packages")
        if type(version) is int and version > VERSION:
            raise _TooNew(f"is of version {quote(version)}, and this hutch reads up to {VERSION}")
        if type(version) is not int or version < 1:
            raise InvalidCopy("has no version")
        if not isinstance(packages, list) or not all(isinstance(each, str) for each in packages):
            raise InvalidCopy("has no list of packages")
        if version > 1 and manifest.get("sha256") != _digest_of(packages):
            raise InvalidCopy(f"is damaged in its {_MANIFEST}")
        self._version = version
        return tuple(packages)

    def items(self, validator: EntryValidator, with_zeros: EntryValidator) -> Generator[Item]:
        while (member := self._member()).name != _TRAILER:
            if any(key.startswith(sparse_tar.PREFIX) for key in member.pax_headers):
                yield from self._sparse_file(member, validator)
                continue
            validator.admit(entry := _entry_for(member))
            (with_zeros if self._version == 1 else validator).admit_data(member.size)
            yield entry
            pieces = self._pieces(member.size)
            yield from self._restore_holes(pieces, validator) if self._version == 1 else pieces
            self._read(-member.size % BLOCKSIZE)
        if not self._trailer_matches(member, len(validator)):
            raise InvalidCopy(f"is damaged: it does not hold what its {_TRAILER} says")
        rest = self._read(len(_END)) + self._file.read(_MAX_PADDING)
        if rest.strip(b"\0") or self._file.read(1):
            raise InvalidCopy(f"goes on after its {_TRAILER}")

    def _sparse_file(self, member: TarInfo, validator: EntryValidator) -> Generator[Item]:
        stored = member.size
        member.name, member.size = sparse_tar.name_and_size(dict(member.pax_headers))
        validator.admit(entry := _entry_for(member))
        if self._version == 1 or member.type != tarfile.REGTYPE:
            raise InvalidCopy(f"has {quote(member.name)}, which cannot be sparse")
        ranges = sparse_tar.read_map(self._read, stored, entry.size, validator.admit_ranges)
        validator.admit_data(sum(length for _, length in ranges))
        yield entry
        position = 0
        for offset, length in [*ranges, (entry.size, 0)]:
            if offset > position:
                yield offset - position
            yield from self._pieces(length)
            position = offset + length
        self._read(-stored % BLOCKSIZE)

    def _pieces(self, size: int) -> Iterator[bytes]:
        return (self._read(min(BATCH, size - start)) for start in range(0, size, BATCH))

    def _restore_holes(self, pieces: Iterable[bytes], validator: EntryValidator) -> Generator[Item]:
        for piece in pieces:
            self._crc = zlib.crc32(piece, self._crc)
            for part in with_holes(piece):
                validator.admit_data(len(part) if isinstance(part, bytes) else 0)
                yield part

    def _trailer_matches(self, member: TarInfo, entries: int) -> bool:
        if self._version == 1:
            trailer = self._read_json(member)
            return (trailer.get("entries"), trailer.get("crc32")) == (entries, self._crc)
        expected = _trailer(self._digest.hexdigest()).ljust(BLOCKSIZE, b"\0")
        return self._read(BLOCKSIZE) == expected

    def _member(self) -> TarInfo:
        member = self._header()
        if member.type == tarfile.XHDTYPE:
            extension = _parse_extension(self._content(member, _MAX_EXTENSION))
            member = self._header()
            member.name = extension.get("path", member.name)
            member.linkname = extension.get("linkpath", member.linkname)
            member.size = int(extension.get("size", member.size))
            member.mtime = float(extension.get("mtime", member.mtime))
            member.pax_headers = extension
        return member

    def _header(self) -> TarInfo:
        if not (block := self._read(BLOCKSIZE)).strip(b"\0"):
            raise EOFError
        return TarInfo.frombuf(block, "utf-8", "surrogateescape")

    def _read_json(self, member: TarInfo) -> dict[str, Any]:
        document = json.loads(self._content(member, _MAX_JSON_SIZE))
        if member.type != tarfile.REGTYPE or not isinstance(document, dict):
            raise InvalidCopy(f"has an unreadable {member.name}")
        return document

    def _content(self, member: TarInfo, limit: int) -> bytes:
        if not 0 <= member.size <= limit:
            raise InvalidCopy(f"has a header or manifest of over {limit} bytes")
        return self._read(member.size + -member.size % BLOCKSIZE)[: member.size]

    def _read(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise EOFError
        self._digest.update(data)
        return data


def _parse_extension(records: bytes) -> dict[str, str]:
    """Each record of a pax header is "LENGTH key=value" and a newline."""
    fields = {}
    while records:
        digits = records[:8].partition(b" ")[0]
        record, records = records[len(digits) + 1 : int(digits)], records[int(digits) :]
        key, equals, value = record.decode(errors="surrogateescape").partition("=")
        if not digits.isdigit() or not equals or not value.endswith("\n"):
            raise InvalidCopy("has an extended header that cannot be read")
        fields[key] = value[:-1]
    return fields


def _entry_for(member: TarInfo) -> Entry:
    if not member.name.startswith(_FILES):
        raise InvalidCopy(f"has {quote(member.name)}, which is not below {_FILES}")
    if member.type not in _TYPES or (member.size and member.type != tarfile.REGTYPE):
        raise InvalidCopy(
            f"has {quote(member.name)}, which is not a plain file, a folder or a link"
        )
    if member.mode & ~0o777:
        raise InvalidCopy(f"has {quote(member.name)}, which has a set-uid or other special bit")
    path = member.name.removeprefix(_FILES)
    twin = None
    if member.islnk():
        twin = member.linkname[len(_FILES) :] if member.linkname.startswith(_FILES) else ""
    return Entry(
        path.removesuffix("/") if member.isdir() else path,
        _TYPES[member.type],
        member.size,
        member.mtime,
        member.mode,
        member.linkname if member.issym() else None,
        twin=twin,
    )
