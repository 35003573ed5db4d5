"""Which sandboxes need their host folders kept safe for git, and after which changes."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from typing import TYPE_CHECKING

from hutch._model.backend import Backend, Connection
from hutch._model.errors import HutchError, PolicyError
from hutch._model.operations import Entry, Spec
from hutch._model.optional_protocols import Leasing, optional
from hutch._runtime import event_loop

if TYPE_CHECKING:
    from hutch._host_folders.git_guard.guard import GitGuard

_MAX_LOOKUPS = 100  # each is a round trip to the sandbox


async def guard_git(backend: Backend, spec: Spec) -> GitGuard | None:
    """A server guards its own folders, and code with no isolation needs no git to get out."""
    if not (spec.project or spec.policy.write):
        return None
    if optional(backend, Leasing) is not None or backend.isolation == "none":
        return None
    if os.name != "posix":
        raise PolicyError(
            "on Windows, hutch cannot keep the code from planting git hooks in a writable folder; "
            "run hutch in WSL, or use read= and collect="
        )
    from hutch._host_folders.git_guard.guard import GitGuard

    making = event_loop.in_thread(GitGuard, spec)
    return await event_loop.uninterrupted(making, lambda guard: event_loop.in_thread(guard.close))


async def record_mount_inodes(guard: GitGuard, connection: Connection) -> None:
    """Call this before any code runs, since it can move the folders above a mount."""
    for place in guard.places:
        with suppress(OSError):
            guard.inodes_inside[place] = _inode(await connection.stat(("/",), place, follow=True))


async def may_concern_git(
    guard: GitGuard, connection: Connection, paths: list[str], *, moved: bool
) -> bool:
    """Whether a change at these absolute paths inside calls for a search. In doubt, it does."""
    if any(".." in path.split("/") for path in paths):
        return True
    paths = [posixpath.normpath(f"/{path.lstrip('/')}") for path in paths]
    try:
        if await _may_lead_elsewhere(guard, connection, paths):
            return True
    except (HutchError, OSError):
        return True
    return await event_loop.in_thread(lambda: guard.is_affected(paths, moved=moved))


async def _may_lead_elsewhere(guard: GitGuard, connection: Connection, paths: list[str]) -> bool:
    """Asks about the part of each path that the host cannot see: up to a writable folder."""
    from hutch._host_folders.git_guard.changes import steps_to

    places, inodes = guard.places, guard.inodes_inside
    unseen: set[str] = set()
    for path in paths:
        for step in steps_to(path):
            unseen.add(step)
            if step in places:
                break
        if len(unseen) > _MAX_LOOKUPS:
            return True
    for step in unseen:
        with suppress(FileNotFoundError, NotADirectoryError):
            entry = await connection.stat(("/",), step, follow=False)
            if step in places:
                is_as_named = _inode(entry) == inodes.get(step)
            else:
                is_as_named = _inode(entry) not in inodes.values()
            if entry.type == "symlink" or not is_as_named:
                return True
    return len(inodes) < len(places)


def _inode(entry: Entry) -> str:
    return entry.version.partition(".")[0]
