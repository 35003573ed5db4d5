"""The persistent workspaces that `hutch.Sandbox(workspace="name")` makes.

Each function takes `backend=`, as a sandbox does. Without it, it searches every reachable one.
"""

import asyncio
import builtins
import os
from collections.abc import Sequence

from hutch._backends import registry
from hutch._model.access import host_path
from hutch._model.error_text import quote, unknown
from hutch._model.errors import BackendUnavailableError, PolicyError
from hutch._model.optional_protocols import WorkspaceStore, optional
from hutch._model.workspace_info import WorkspaceInfo
from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import wait_for
from hutch._storage import workspace_archive
from hutch._storage.workspaces import HostWorkspaceStore, check_name

__all__ = ["WorkspaceInfo", "export", "list", "remove"]

_OPTIONAL_TIMEOUT = 1.0  # seconds to wait for a backend that the caller did not name
_HOST = HostWorkspaceStore()

_Found = builtins.list[tuple[WorkspaceStore, WorkspaceInfo]]


def list(*, backend: registry.Choice = None) -> builtins.list[WorkspaceInfo]:
    """Return the workspaces, sorted by name."""
    return sorted((info for _, info in _find_all(backend)), key=lambda info: info.name)


def export(
    name: str, path: str | os.PathLike[str], *, backend: registry.Choice = None
) -> builtins.list[str]:
    """Write a workspace's files to a tar, compressed as its suffix says, whole or not at all.

    Returns what it left out: special files, outward links, and paths too long to unpack. Raises
    `WorkspaceBusyError` if a sandbox has the workspace open.
    """
    workspace_archive.check_target(target := host_path(path, "export"))
    store = _store_of(name, backend)
    with workspace_archive.writing(target) as archive:
        wait_for(store.export_workspace(name, archive))
    return archive.left_out


def remove(name: str, *, backend: registry.Choice = None) -> None:
    """Remove a workspace for good. Raises `WorkspaceBusyError` if a sandbox has it open."""
    wait_for(_store_of(name, backend).remove_workspace(name))


def _store_of(name: str, backend: registry.Choice) -> WorkspaceStore:
    check_name(name)
    found = _find_all(backend)
    stores = [store for store, info in found if info.name == name]
    if not stores:
        raise unknown("workspace", name, [info.name for _, info in found])
    if len(stores) > 1:
        places = " and ".join(store.name for store in stores)
        raise PolicyError(f"{places} each have a workspace {quote(name)}; name the backend")
    return stores[0]


def _find_all(backend: registry.Choice) -> _Found:
    if backend is None:
        return wait_for(_list_stores([_HOST], _other_stores()))
    chosen = registry.candidates(backend)
    stores = [(each, optional(each, WorkspaceStore) or _HOST) for each in chosen]
    # An engine that only `auto` names may be down, as when no backend is given.
    others = [store for each, store in stores if registry.is_automatic(each) and store is not _HOST]
    return wait_for(_list_stores([store for _, store in stores if store not in others], others))


def _other_stores() -> builtins.list[WorkspaceStore]:
    backends = []
    for name in registry.registered():
        try:
            backends += registry.candidates(name)
        except BackendUnavailableError:
            continue
    return [store for each in backends if (store := optional(each, WorkspaceStore))]


async def _list_stores(
    required: Sequence[WorkspaceStore], others: Sequence[WorkspaceStore]
) -> _Found:
    answers = await asyncio.gather(
        *(store.list_workspaces() for store in required), *map(_list_optional, others)
    )
    pairs = zip((*required, *others), answers, strict=True)
    found: dict[tuple[str, str], tuple[WorkspaceStore, WorkspaceInfo]] = {}
    for store, infos in pairs:
        for info in infos:  # backends may share a store, as those of one engine do
            found.setdefault((info.backend, info.name), (store, info))
    return [*found.values()]


async def _list_optional(store: WorkspaceStore) -> builtins.list[WorkspaceInfo]:
    listing = event_loop.background(store.list_workspaces())
    try:
        if await event_loop.within(_OPTIONAL_TIMEOUT, listing):
            return listing.result()
    except BackendUnavailableError:
        return []
    except Exception as error:
        event_loop.log_failure(error, "%s did not list its workspaces: %r", store.name, error)
        return []
    finally:
        listing.cancel()
    event_loop.log.warning(
        "%s did not list its workspaces; name that backend to see why", store.name
    )
    return []
