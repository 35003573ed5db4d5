"""A sandbox's files: a private folder on the host, accessed with the guest's symlink-safe code."""

import asyncio
import atexit
import contextlib
import itertools
import os
import posixpath
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator
from functools import lru_cache, partial
from typing import Any, Self, TypeVar

from hutch._backends.wasm.layout import Layout
from hutch._client import replies
from hutch._client.item_frames import fields_of, item_of
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError, SandboxClosedError
from hutch._model.operations import Entry, Item, Root
from hutch._os import file_operations, locked_dirs
from hutch._os.disk_space import OverLimit, refused_by_file_system
from hutch._os.tree_writer import TreeWriter
from hutch._runtime import event_loop, resource_errors
from hutch._runtime.process_state import Descriptor, PerProcess
from hutch._wire import framing
from hutch._wire.replies import Unchecked
from hutch._wire.requests import FileRequest
from hutch._wire.sandbox_layout import BLOCK

_T = TypeVar("_T")

_BATCH = 2**20
_MOST_SPARES = 4

_numbers = itertools.count()
_scratch_folders = PerProcess(dict[str, str])
"""By the temporary folder that each is in."""
_pending_removal = PerProcess(set[str])
"""Folders whose removal hit a resource error. The next sandbox to close retries them."""


async def _scratch() -> str:
    """Holds all of one process's sandboxes. If that is killed, the next one removes it."""
    parent, folders = tempfile.gettempdir(), _scratch_folders.value
    known = folders.get(parent)
    if not known or not os.path.isdir(known):  # something may have cleaned the temporary folder
        await event_loop.in_thread(locked_dirs.sweep, parent, locked_dirs.remove_tree)
        if folders.get(parent) == known:  # or another sandbox has made it meanwhile
            folders[parent], lock = locked_dirs.create_locked(os.path.realpath(parent))
            atexit.register(_remove_at_exit, os.getpid(), folders[parent], Descriptor(lock))
    return folders[parent]


def _remove_at_exit(pid: int, path: str, lock: Descriptor) -> None:
    with contextlib.suppress(OSError):  # the next process sweeps it
        while os.getpid() == pid and os.path.exists(path):
            with contextlib.suppress(FileNotFoundError):  # a sandbox is removing its own part
                locked_dirs.remove_tree(path)
    lock.close()


@lru_cache(maxsize=8)
def _spares(scratch: str, workdir: str) -> list[Layout]:
    """Emptied folders. Making and removing them would be a third of a short run's cost."""
    return []


class Folder:
    """Each piece of work runs on a thread, and is never left half done."""

    def __init__(self, scratch: str, workdir: str, disk: int | None) -> None:
        self._spares = _spares(scratch, workdir)
        if self._spares:
            self.layout = self._spares.pop()
        else:
            self.layout = Layout(f"{scratch}/{next(_numbers)}", workdir)
            self.layout.make()
        self.closed = False
        self._modes_intact = True
        """Only guests have modified it, and they cannot chmod."""
        self._limit = disk
        self._used: int | None = 0
        self._work: set[asyncio.Task[Any]] = set()

    @classmethod
    async def create(cls, workdir: str, disk: int | None) -> Self:
        workdir = posixpath.normpath(f"/{workdir.lstrip('/')}")  # removes any ".."
        try:
            return cls(await _scratch(), workdir, disk)
        except OSError as error:
            raise resource_errors.cannot(
                "make a sandbox's folder", error, "check TMPDIR"
            ) from error

    async def _in_thread(self, work: Callable[..., _T], *args: object) -> _T:
        self.refuse_if_closed()
        self._modes_intact = False
        task = event_loop.background(event_loop.in_thread(work, *args))
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await event_loop.within(None, task)
            raise

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise SandboxClosedError("the sandbox was closed; start a new one")

    def changed(self) -> None:
        self._used = None

    async def used(self) -> int:
        return await self._in_thread(self._count) if self._used is None else self._used

    def _count(self) -> int:
        try:
            used = sum(self.layout.sizes())
        except OSError:  # nested too deep
            used = (self._limit or 0) + 1
        self._used = used
        return used

    def _reserve(self, size: int) -> None:
        used = self._count() if self._used is None else self._used
        if self._limit is not None and used + size > self._limit:
            used = self._count()
            if used + size > self._limit:
                raise OverLimit
        self._used = used + size

    async def perform(self, request: FileRequest) -> AsyncGenerator[Item | Unchecked]:
        """Yield what one of the guest's operations sends, and last its reply."""
        path, request["path"] = request["path"], self.layout.on_host(request["path"])
        steps = self._steps(request)
        try:
            while True:
                with _errors_for(path):
                    batch, finished = await self._in_thread(_next_batch, steps)
                for item in batch:
                    yield item
                if finished:
                    return
        finally:
            steps.close()

    def _steps(self, request: FileRequest) -> Generator[Item | Unchecked]:
        with self.layout.root(tuple(request["root"])) as opened:
            steps = file_operations.perform(opened, request)
            item: Item | None = None
            try:
                while True:
                    if frame := next(steps):
                        item = item_of(*frame, item, replies.entry)
                        yield item
            except StopIteration as finished:
                yield finished.value or {}
            finally:
                steps.close()

    async def unpack(self, root: Root, items: AsyncIterable[Item]) -> None:
        with _errors_for(root[-1]):
            opened = self.layout.root(root)
        writer = TreeWriter(opened, self._reserve)
        batch: list[Item] = []
        size, path = 0, ""

        def write(*, last: bool) -> None:
            nonlocal path
            for item in batch:
                path = item.path if isinstance(item, Entry) else path
                with _errors_for(path):
                    if isinstance(item, Entry):
                        _check_name(path)
                        writer.begin(fields_of(item) | {"path": self.layout.on_host(path)})
                    elif isinstance(item, int):
                        writer.skip(item)
                    else:
                        writer.write(item)
            if last:
                with _errors_for(path):
                    writer.finish()

        try:
            async for item in items:
                batch.append(item)
                size += len(item) if isinstance(item, bytes) else BLOCK
                if size >= _BATCH:
                    await self._in_thread(partial(write, last=False))
                    batch, size = [], 0
            await self._in_thread(partial(write, last=True))
        finally:
            writer.discard()
            opened.close()

    async def clear(self) -> None:
        await self._in_thread(self._recreate)

    def _recreate(self) -> None:
        locked_dirs.remove_tree(self.layout.top)
        self.layout.make()
        self._used = 0

    async def remove(self) -> None:
        self.closed = True
        while self._work:
            await asyncio.wait(self._work)
        if self._modes_intact and len(self._spares) < _MOST_SPARES and self.layout.empty_quickly():
            self._spares.append(self.layout)
        elif not await _remove(self.layout.top):
            return
        while _pending_removal.value and await _remove(_pending_removal.value.pop()):
            pass


async def _remove(top: str) -> bool:
    """False if a transient resource error has deferred the removal."""
    try:
        await event_loop.in_thread(locked_dirs.remove_tree, top)
    except OSError as error:
        if error.errno not in resource_errors.TRANSIENT_ERRNOS:
            raise
        _pending_removal.value.add(top)
        return False
    return True


def _next_batch(steps: Iterator[_T]) -> tuple[list[_T], bool]:
    batch, size = [], 0
    for item in steps:
        batch.append(item)
        size += len(item) if isinstance(item, bytes) else BLOCK
        if size >= _BATCH:
            return batch, False
    return batch, True


def _check_name(path: str) -> None:
    """One such name would make every listing of its folder fail inside, and so every import."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise PolicyError(f"the wasm backend needs names in UTF-8; rename {quote(path)}") from None


@contextlib.contextmanager
def _errors_for(path: str) -> Iterator[None]:
    """Errors name the caller's path, and none of the host's."""
    try:
        yield
    except OSError as error:
        reason = framing.HOST_IS_FULL if refused_by_file_system(error) else error.strerror
        details = {"errno": error.errno, "message": reason or "", "path": path}
        raise replies.failure(details) from None
