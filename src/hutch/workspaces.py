"""The persistent workspaces that `hutch.Sandbox(workspace="name")` makes.

Each function takes `backend=`, as a sandbox does. Without it, it looks wherever it can reach.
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

_PATIENCE = 1.0  # with a backend that nobody asked for
_HOST = HostKeeper()

_Found = builtins.list[tuple[WorkspaceKeeper, WorkspaceInfo]]


def list(*, backend: selection.Choice = None) -> builtins.list[WorkspaceInfo]:
    """Return the workspaces, sorted by name."""
    return sorted((info for _, info in _survey(backend)), key=lambda info: info.name)


def export(
    name: str, path: str | os.PathLike[str], *, backend: selection.Choice = None
) -> builtins.list[str]:
    """Write a workspace's files to a tar, compressed as its suffix says, whole or not at all.

    Returns what it left out: special files, outward links, and paths too long to unpack. Raises
    `WorkspaceBusyError` if a sandbox has the workspace open.
    """
    workspace_archive.check_target(target := host_path(path, "export"))
    keeper = _keeper_of(name, backend)
    with workspace_archive.writing(target) as archive:
        wait_for(keeper._export_workspace(name, archive))
    return archive.left_out


def remove(name: str, *, backend: selection.Choice = None) -> None:
    """Remove a workspace for good. Raises `WorkspaceBusyError` if a sandbox has it open."""
    wait_for(_keeper_of(name, backend)._remove_workspace(name))


def _keeper_of(name: str, backend: selection.Choice) -> WorkspaceKeeper:
    check_name(name)
    found = _survey(backend)
    keepers = [keeper for keeper, info in found if info.name == name]
    if not keepers:
        raise unknown("workspace", name, [info.name for _, info in found])
    if len(keepers) > 1:
        places = " and ".join(keeper.name for keeper in keepers)
        raise PolicyError(f"{places} each have a workspace {quote(name)}; name the backend")
    return keepers[0]


def _survey(backend: selection.Choice) -> _Found:
    if backend is None:
        return wait_for(_ask([_HOST], _other_keepers()))
    chosen = selection.candidates(backend)
    keepers = [each if isinstance(each, WorkspaceKeeper) else _HOST for each in chosen]
    return wait_for(_ask(keepers, []))


def _other_keepers() -> builtins.list[WorkspaceKeeper]:
    backends = []
    for name in selection._registered():
        try:
            backends += selection.candidates(name)
        except BackendUnavailableError:
            continue
    return [backend for backend in backends if isinstance(backend, WorkspaceKeeper)]


async def _ask(required: Sequence[WorkspaceKeeper], optional: Sequence[WorkspaceKeeper]) -> _Found:
    answers = await asyncio.gather(
        *(keeper._list_workspaces() for keeper in required), *map(_ask_briefly, optional)
    )
    pairs = zip((*required, *optional), answers, strict=True)
    found: dict[tuple[str, str], tuple[WorkspaceKeeper, WorkspaceInfo]] = {}
    for keeper, infos in pairs:
        for info in infos:  # backends may share a store, as those of one engine do
            found.setdefault((info.backend, info.name), (keeper, info))
    return [*found.values()]


async def _ask_briefly(keeper: WorkspaceKeeper) -> builtins.list[WorkspaceInfo]:
    asking = reactor.background(keeper._list_workspaces())
    try:
        if await reactor.within(_PATIENCE, asking):
            return asking.result()
    except BackendUnavailableError:
        return []
    except Exception as error:
        reactor.log_failure(error, "%s did not list its workspaces: %r", keeper.name, error)
        return []
    finally:
        asking.cancel()
    reactor.log.warning("%s did not list its workspaces; name that backend to see why", keeper.name)
    return []
