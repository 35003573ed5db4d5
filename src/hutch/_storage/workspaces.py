"""Persistent workspaces: the folders on this host, and the rules for a name.

workspaces/NAME/                 locked by its one user
workspaces/NAME/manifest.json    out of the code's reach
workspaces/NAME/files/
workspaces/.transit/             those being made or removed, swept after a crash
"""

import contextlib
import errno
import json
import os
import re
import sys
import time
from collections.abc import Iterator

from hutch._model.error_text import quote, unknown
from hutch._model.errors import BackendError, PolicyError, WorkspaceBusyError
from hutch._model.workspace_info import WorkspaceArchive, WorkspaceInfo
from hutch._runtime import event_loop, resource_errors
from hutch._runtime.process_state import Descriptor
from hutch._storage import data_dirs

if sys.platform != "win32":  # there, only Docker stores workspaces
    import fcntl

    from hutch._os import locked_dirs

    _FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_VERSION = 1
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


def check_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise PolicyError(
            f"workspace name {quote(name)} must be up to 128 letters, digits, '_', '.' and '-', "
            "starting with a letter or a digit"
        )
    return name


def busy(name: str) -> WorkspaceBusyError:
    return WorkspaceBusyError(
        f"workspace {quote(name)} is in use; close the sandbox that has it open, and try again"
    )


class WorkspaceLock:
    """An exclusive lock on a workspace, until `release` or the end of this process."""

    def __init__(self, folder: str, lock: Descriptor) -> None:
        self.folder = folder
        self.files = f"{folder}/files"
        self._lock = lock

    def release(self) -> None:
        _unlock(self._lock)


def lock_workspace(name: str, *, create: bool = True) -> WorkspaceLock:
    """Lock a workspace on this host. Blocks."""
    check_name(name)
    with _as_backend_errors(f"open workspace {quote(name)}"):
        held = _acquire(name, create=create)
        try:
            _check_manifest(name, held.folder)
            os.chmod(held.files, 0o755)  # the code may have made it inaccessible
        except BaseException:
            held.release()
            raise
        return held


class HostWorkspaceStore:
    """The workspaces of the backends that mount a folder of this host's."""

    name = "native"

    async def list_workspaces(self) -> list[WorkspaceInfo]:
        return await event_loop.in_thread(_list)

    async def export_workspace(self, name: str, archive: WorkspaceArchive) -> None:
        await event_loop.in_thread(_export, name, archive)

    async def remove_workspace(self, name: str) -> None:
        await event_loop.in_thread(_remove, name)


def _list() -> list[WorkspaceInfo]:
    found = []
    with _as_backend_errors("list workspaces"):
        for name in _names():
            folder = f"{_store()}/{name}"
            with contextlib.suppress(FileNotFoundError), _store_lock():
                if lock := _try_lock(folder):
                    _unlock(lock)
                created = _manifest(folder).get("created")
                created = created if isinstance(created, float) else None
                found.append(WorkspaceInfo(name, HostWorkspaceStore.name, created, busy=not lock))
    return found


def _export(name: str, archive: WorkspaceArchive) -> None:
    held = lock_workspace(name, create=False)
    try:
        archive.add_folder(held.files)
    finally:
        held.release()


def _remove(name: str) -> None:
    """Even a damaged one. It is renamed away first, however long the deletion takes."""
    with _as_backend_errors(f"remove workspace {quote(name)}"):
        held = _acquire(name, create=False)
        try:
            _refuse_newer(name, _manifest(held.folder))
            with _staging_folder() as staging:
                os.rename(held.folder, f"{staging}/old")
        finally:
            held.release()


def _store() -> str:
    return data_dirs.folder("workspaces")


def _names() -> list[str]:
    with os.scandir(_store()) as entries:
        folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    return sorted(filter(_NAME.fullmatch, folders))


def _acquire(name: str, *, create: bool) -> WorkspaceLock:
    if sys.platform == "win32":
        raise PolicyError("on Windows only Docker keeps workspaces; use backend='docker'")
    folder = f"{_store()}/{name}"
    while True:
        try:
            with _store_lock():
                lock = _try_lock(folder)
        except FileNotFoundError:
            if not create:
                raise unknown("workspace", name, _names()) from None
            _make(folder)
            continue
        if lock is None:
            raise busy(name)
        return WorkspaceLock(folder, lock)


def _make(folder: str) -> None:
    with _staging_folder() as staging:
        os.mkdir(new := f"{staging}/new", 0o700)
        os.mkdir(f"{new}/files")
        with open(f"{new}/manifest.json", "x", encoding="utf-8") as manifest:
            json.dump({"version": _VERSION, "created": time.time()}, manifest)
            manifest.flush()
            os.fsync(manifest.fileno())
        try:
            os.rename(new, folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # created concurrently
                raise


@contextlib.contextmanager
def _staging_folder() -> Iterator[str]:
    """A temporary folder that is removed, with its content, even if this process is killed."""
    os.makedirs(transit := f"{_store()}/.transit", 0o700, exist_ok=True)
    locked_dirs.sweep(transit, locked_dirs.remove_tree)
    staging, lock = locked_dirs.create_locked(transit)
    with contextlib.closing(Descriptor(lock)):
        try:
            yield staging
        finally:
            locked_dirs.remove_tree(staging)


@contextlib.contextmanager
def _store_lock() -> Iterator[None]:
    """Serialises lock attempts, so that a listing's probe never makes a workspace look busy."""
    lock = Descriptor(os.open(_store(), _FOLDER))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        _unlock(lock)


def _try_lock(folder: str) -> Descriptor | None:
    lock = Descriptor(os.open(folder, _FOLDER))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(lock.fileno()), os.lstat(folder)):
            raise FileNotFoundError  # its last user removed it
    except BaseException as error:
        lock.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock


def _unlock(lock: Descriptor) -> None:
    if lock.fileno() >= 0:
        fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked just now may still have a copy
        lock.close()


def _manifest(folder: str) -> dict[str, object]:
    """Empty if it is damaged."""
    try:
        with open(f"{folder}/manifest.json", "rb") as file:
            manifest = json.load(file)
    except (FileNotFoundError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _check_manifest(name: str, folder: str) -> None:
    manifest = _manifest(folder)
    _refuse_newer(name, manifest)
    if manifest.get("version") != _VERSION or not os.path.isdir(f"{folder}/files"):
        raise BackendError(
            f"workspace {quote(name)} is damaged; save what you need from {quote(folder)}, "
            f"then run `hutch workspace remove {name}`"
        )


def _refuse_newer(name: str, manifest: dict[str, object]) -> None:
    if isinstance(version := manifest.get("version"), int) and version > _VERSION:
        raise BackendError(
            f"workspace {quote(name)} has layout version {version}, and this hutch knows only "
            f"version {_VERSION}; upgrade hutch"
        )


@contextlib.contextmanager
def _as_backend_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise resource_errors.cannot(action, error, "check HUTCH_HOME") from error
