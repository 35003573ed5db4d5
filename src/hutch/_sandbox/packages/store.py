"""The cache of layers.

    layers/KEY/layer.json    {"version": 1, "name": ..., "hooks_start": ..., "made_for": ...}
    layers/KEY/files/

A layer is written in a claimed folder and then renamed, so it is there whole or not at all.
"""

import asyncio
import fcntl
import hashlib
import json
import os
import re
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from hutch._backends import reactor, storage
from hutch._backends.forks import Descriptor
from hutch._backends.layers import Layer
from hutch._linux import claims
from hutch._model.errors import FileTooLargeError, InstallError, PathError
from hutch._model.operations import Entry, Item
from hutch._model.sizes import format_size
from hutch._model.spelling import quote
from hutch._sandbox import download

VERSION = 1
LARGEST = 8 * 2**30
MOST_ENTRIES = 300_000

_LONGEST_PATH = 700  # under macOS's 1,024 with the folder's own, and shallow enough to recurse
_DEEPEST = 100
_TURN_POLL = 0.05


class Wish(NamedTuple):
    """All that decides what a layer holds. No credential is part of it."""

    language: str
    packages: tuple[str, ...]
    runtime: str
    sources: tuple[tuple[str, str], ...]
    scripts: bool

    def folder(self) -> str:
        key = hashlib.sha256(json.dumps(self).encode()).hexdigest()[:32]
        try:
            return f"{storage.folder('layers')}/{key}"
        except OSError as error:
            raise _cannot_store(error) from error


def find(wish: Wish) -> Layer | None:
    """Blocks."""
    folder = wish.folder()
    if not os.path.lexists(folder):
        return None
    try:
        with open(f"{folder}/layer.json", "rb") as file:
            manifest = json.load(file)
    except (OSError, ValueError):
        manifest = None
    match manifest:
        case {"version": int(version)} if version > VERSION:
            raise InstallError(f"{quote(folder)} was made by a newer hutch; upgrade, or remove it")
        case {"version": 1, "name": str(name), "hooks_start": bool(hooks_start)}:
            if re.fullmatch("[0-9a-f]{32}", name) and os.path.isdir(f"{folder}/files"):
                return Layer(name, f"{folder}/files", wish.language, hooks_start)
    raise InstallError(f"the cached packages at {quote(folder)} are damaged; remove that folder")


@asynccontextmanager
async def turn(wish: Wish) -> AsyncIterator[None]:
    """Spares others, in any process, from building the same meanwhile."""
    path = f"{wish.folder()}.lock"
    try:
        lock = Descriptor(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise _cannot_store(error) from error
    try:
        while not _take(lock):
            await asyncio.sleep(_TURN_POLL)
        try:
            yield
        finally:
            # Whoever comes later finds the layer. After a failure two may build, which is safe.
            with suppress(FileNotFoundError):
                os.unlink(path)
    finally:
        lock.close()


def _take(lock: Descriptor) -> bool:
    try:
        fcntl.flock(lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def keep(wish: Wish, items: AsyncIterable[Item]) -> Layer:
    """`items` come from the installer, where the packages' own code may have run."""
    parent = os.path.dirname(wish.folder())
    try:
        await reactor.in_thread(claims.sweep, parent, claims.remove_tree)
        draft, claim = claims.claim(parent)
        lock = Descriptor(claim)
        try:
            await download.save(_screened(items), f"{draft}/files", LARGEST)
            await reactor.uninterrupted(reactor.in_thread(_publish, draft, wish))
        finally:
            await reactor.uninterrupted(_discard(draft, lock))
    except FileTooLargeError:
        raise InstallError(f"the packages take over {format_size(LARGEST)}; name fewer") from None
    except PathError as error:
        raise InstallError(f"the installer's files are not safe to keep: {error}") from None
    except OSError as error:
        raise _cannot_store(error) from error
    layer = await reactor.in_thread(find, wish)
    assert layer
    return layer


async def _discard(draft: str, lock: Descriptor) -> None:
    try:
        await reactor.in_thread(claims.remove_tree, draft)
    finally:
        lock.close()


async def _screened(items: AsyncIterable[Item]) -> AsyncIterator[Item]:
    """What `download.save` does not see to. It drops devices, set-id bits and outward links."""
    count = 0
    async for item in items:
        if isinstance(item, Entry):
            if (count := count + 1) > MOST_ENTRIES:
                raise InstallError(f"the packages have over {MOST_ENTRIES} files; name fewer")
            if count == 1 and item.type != "directory":
                raise PathError("they are not a folder")
            if len(item.path) > _LONGEST_PATH or item.path.count("/") > _DEEPEST:
                raise PathError(f"the path {quote(item.path)} is too long")
        yield item
    if not count:
        raise PathError("they are not a folder")


def _publish(draft: str, wish: Wish) -> None:
    files = f"{draft}/files"
    for folder, _, names in os.walk(files):  # the code may be another user, whatever the umask
        os.chmod(folder, 0o755)
        for path in (f"{folder}/{name}" for name in names):
            if not os.path.islink(path):
                os.chmod(path, 0o755 if os.stat(path).st_mode & 0o100 else 0o644)
    manifest = {
        "version": VERSION,
        "name": os.urandom(16).hex(),
        "hooks_start": os.path.lexists(f"{files}/sitecustomize.py"),
        "made_for": wish._asdict(),
    }
    with open(f"{draft}/layer.json", "w") as file:
        json.dump(manifest, file, indent=2)
    try:
        os.rename(draft, wish.folder())
    except OSError:
        if not os.path.isdir(wish.folder()):  # or else another process was quicker
            raise


def _cannot_store(error: OSError) -> InstallError:
    return InstallError(
        f"cannot store packages: {error.strerror} at {quote(error.filename)}; "
        "see to that, or set HUTCH_HOME to another folder"
    )
