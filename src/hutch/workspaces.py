"""The persistent workspaces that `hutch.Sandbox(workspace="name")` makes.

Each function takes `backend=`, as a sandbox does. Without it, it searches every reachable one.
"""

import asyncio
import builtins
import os
from collections.abc import Sequence

from hutch._backends import reactor, selection, workspace_archive
from hutch._backends.workspaces import HostKeeper, WorkspaceInfo, WorkspaceKeeper, check_name
from hutch._model.access import host_path
from hutch._model.errors import BackendUnavailableError, PolicyError
from hutch._model.spelling import quote, unknown
from hutch._sandbox.errands import wait_for

__all__ = ["WorkspaceInfo", "export", "list", "remove"]

_OPTIONAL_TIMEOUT = 1.0  # seconds to wait for a backend that the caller did not name
_HOST = HostKeeper()

_Found = builtins.list[tuple[WorkspaceKeeper, WorkspaceInfo]]


def list(*, backend: selection.Choice = None) -> builtins.list[WorkspaceInfo]:
    """Return the workspaces, sorted by name."""
    return sorted((info for _, info in _find_all(backend)), key=lambda info: info.name)


def export(
    name: str, path: str | os.PathLike[str], *, backend: selection.Choice = None
) -> builtins.list[str]:
    """Write a workspace's files to a tar, compressed as its suffix says, whole or not at all.

    Returns what it left out: special files, outward links, and paths too long to unpack. Raises
    `WorkspaceBusyError` if a sandbox has the workspace open.
    """
    workspace_archive.check_target(target := host_path(path, "export"))
    store = _store_of(name, backend)
    with workspace_archive.writing(target) as archive:
        wait_for(store._export_workspace(name, archive))
    return archive.left_out


def remove(name: str, *, backend: selection.Choice = None) -> None:
    """Remove a workspace for good. Raises `WorkspaceBusyError` if a sandbox has it open."""
    wait_for(_store_of(name, backend)._remove_workspace(name))


def _store_of(name: str, backend: selection.Choice) -> WorkspaceKeeper:
    check_name(name)
    found = _find_all(backend)
    stores = [store for store, info in found if info.name == name]
    if not stores:
        raise unknown("workspace", name, [info.name for _, info in found])
    if len(stores) > 1:
        places = " and ".join(store.name for store in stores)
        raise PolicyError(f"{places} each have a workspace {quote(name)}; name the backend")
    return stores[0]


def _find_all(backend: selection.Choice) -> _Found:
    if backend is None:
        return wait_for(_list_stores([_HOST], _other_stores()))
    chosen = selection.candidates(backend)
    stores = [each if isinstance(each, WorkspaceKeeper) else _HOST for each in chosen]
    return wait_for(_list_stores(stores, []))


def _other_stores() -> builtins.list[WorkspaceKeeper]:
    backends = []
    for name in selection._registered():
        try:
            backends += selection.candidates(name)
        except BackendUnavailableError:
            continue
    return [backend for backend in backends if isinstance(backend, WorkspaceKeeper)]


async def _list_stores(
    required: Sequence[WorkspaceKeeper], optional: Sequence[WorkspaceKeeper]
) -> _Found:
    answers = await asyncio.gather(
        *(store._list_workspaces() for store in required), *map(_list_optional, optional)
    )
    pairs = zip((*required, *optional), answers, strict=True)
    found: dict[tuple[str, str], tuple[WorkspaceKeeper, WorkspaceInfo]] = {}
    for store, infos in pairs:
        for info in infos:  # backends may share a store, as those of one engine do
            found.setdefault((info.backend, info.name), (store, info))
    return [*found.values()]


async def _list_optional(store: WorkspaceKeeper) -> builtins.list[WorkspaceInfo]:
    listing = reactor.background(store._list_workspaces())
    try:
        if await reactor.within(_OPTIONAL_TIMEOUT, listing):
            return listing.result()
    except BackendUnavailableError:
        return []
    except Exception as error:
        reactor.log_failure(error, "%s did not list its workspaces: %r", store.name, error)
        return []
    finally:
        listing.cancel()
    reactor.log.warning("%s did not list its workspaces; name that backend to see why", store.name)
    return []
