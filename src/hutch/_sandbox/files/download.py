"""Writing what a sandbox sent onto the host. Every name, link and mode in it is hostile."""

import contextlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable

from hutch._model.error_text import quote
from hutch._model.errors import FileTooLargeError, PathError
from hutch._model.operations import Entry, Item, content_length
from hutch._model.sizes import format_size
from hutch._os.sparse_files import append_hole
from hutch._runtime import event_loop
from hutch._sandbox.files.destinations import open_destination
from hutch._sandbox.files.upload import write_in_thread
from hutch._storage.atomic_file import AtomicFile
from hutch._wire.sandbox_layout import BLOCK

_ENTRY_ALLOWANCE = 64 * BLOCK


def is_plain_path(path: str) -> bool:
    """Whether a path from a guest stays below whatever folder it is joined to."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


async def save(
    items: AsyncIterable[Item], target: str, max_bytes: int | None, shared: Iterable[str] = ()
) -> list[str]:
    """Write a packed file or folder at `target`. Returns the paths that were left out."""
    if not os.supports_dir_fd:
        raise PathError("Windows cannot write a sandbox's names safely; use files.read_bytes")
    writer = _Writer(target, shared)
    try:
        await write_in_thread(_bounded(items, max_bytes), writer.take)
        await event_loop.uninterrupted(event_loop.in_thread(writer.commit))
    finally:
        writer.close()
    return writer.left_out


async def _bounded(items: AsyncIterable[Item], max_bytes: int | None) -> AsyncIterator[Item]:
    total = entries = 0
    async for item in items:
        if isinstance(item, Entry):
            entries += max(BLOCK, len(item.path))
        else:
            total += content_length(item)
        # Sparse files and hard links can do that. A disk fits a few extra entries.
        if max_bytes is not None and (total > max_bytes or entries > max_bytes + _ENTRY_ALLOWANCE):
            raise FileTooLargeError(
                f"the download is larger than {format_size(max_bytes)}; raise max_file to allow it"
            )
        yield item


class _Writer:
    """Goes from folder to folder by descriptor, and follows no link below the target."""

    def __init__(self, target: str, shared: Iterable[str]) -> None:
        self.left_out: list[str] = []
        self._target = target
        self._shared = shared
        self._top: int | None = None
        self._temp: tuple[AtomicFile, int, Entry] | None = None

    def take(self, items: Iterable[Item]) -> None:
        for item in items:
            if isinstance(item, Entry):
                self.commit()
                self._begin(item)
            elif self._temp:
                file = self._temp[0].file
                if isinstance(item, bytes):
                    file.write(item)
                else:
                    file.flush()
                    append_hole(file.fileno(), item)

    def close(self) -> None:
        if self._temp:
            temp, folder, _ = self._temp
            temp.discard()
            os.close(folder)
        if self._top is not None:
            os.close(self._top)

    def _begin(self, entry: Entry) -> None:
        if self._top is None:
            self._begin_top(entry)
        elif not is_plain_path(entry.path):
            raise PathError(f"the sandbox sent the name {quote(entry.path)}, which is not safe")
        elif entry.type == "other" or (entry.type == "symlink" and _leads_out(entry)):
            self.left_out.append(entry.path)
        elif entry.type == "directory":
            os.close(self._descend(entry.path.split("/"), make_last=True))
        else:
            *parents, name = entry.path.split("/")
            self._create(self._descend(parents), name, entry)

    def _begin_top(self, entry: Entry) -> None:
        if entry.type not in ("file", "directory"):
            raise PathError("only a plain file or a folder can be downloaded")
        is_folder = entry.type == "directory"
        folder, name = (self._target, "") if is_folder else os.path.split(self._target)
        fd = open_destination(folder, self._shared, make=True)
        if is_folder:
            self._top = fd
        else:
            self._top = os.open(os.devnull, os.O_RDONLY)  # nothing can lie below a file
            self._create(fd, name, entry)

    def _descend(self, names: list[str], *, make_last: bool = False) -> int:
        """Each folder has an entry of its own, so that none is made without being counted."""
        assert self._top is not None
        fd = os.dup(self._top)
        for depth, name in enumerate(names, 1):
            try:
                if make_last and depth == len(names):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            except NotADirectoryError:
                path = os.path.join(self._target, *names)
                raise PathError(
                    f"{quote(path)} is or lies behind a link or a file; move that"
                ) from None
            finally:
                os.close(fd)
            fd = inner
        return fd

    def _create(self, folder: int, name: str, entry: Entry) -> None:
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(os.close, folder)
            if entry.target is None:
                mode = 0o666 if entry.mode is None else entry.mode & 0o755 | 0o600
                self._temp = (AtomicFile(name, folder, mode), folder, entry)
                unless_kept.pop_all()
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
                os.symlink(entry.target, name, dir_fd=folder)

    def commit(self) -> None:
        """Put the file that is being written in its place."""
        if self._temp:
            temp, folder, entry = self._temp
            temp.file.flush()
            if entry.mtime is not None:
                with contextlib.suppress(OverflowError):
                    os.utime(temp.file.fileno(), (entry.mtime, entry.mtime))
            temp.commit()
            self._temp = None
            os.close(folder)


def _leads_out(link: Entry) -> bool:
    """`..` may only come first: after another link, it could go anywhere."""
    names = [name for name in (link.target or "").split("/") if name not in ("", ".")]
    ups = names.count("..")
    is_absolute = not link.target or link.target.startswith("/") or "\0" in link.target
    return is_absolute or names[:ups] != [".."] * ups or ups > link.path.count("/")
