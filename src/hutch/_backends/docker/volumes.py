"""Persistent workspaces, as named volumes.

The container that uses one is named after it. The engine refuses a duplicate name, so the name is
a lock across all of its clients, released when the container is removed.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
from datetime import datetime
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlencode

from hutch._backends.docker import endpoint, labels
from hutch._backends.docker.api_errors import CONFLICT, NOT_FOUND, ConflictError
from hutch._backends.docker.clients import engine_at
from hutch._backends.docker.users import User
from hutch._model.error_text import quote
from hutch._model.errors import BackendError
from hutch._model.workspace_info import WorkspaceArchive, WorkspaceInfo
from hutch._runtime import event_loop
from hutch._storage.workspaces import busy, check_name

if TYPE_CHECKING:
    from hutch._backends.docker.engine import Container, Engine

_WORKSPACE = "hutch.workspace"
_USER = "hutch.user"
_FOLDER = "workspace"


def _volume_of(name: str) -> str:
    """Each HUTCH_HOME has workspaces of its own, as it does on the host."""
    home = os.environ.get("HUTCH_HOME")
    home = home and os.path.realpath(os.path.expanduser(home))
    scope = f".{hashlib.sha256(os.fsencode(home)).hexdigest()[:8]}" if home else ""
    return f"hutch-workspace{scope}-{name}"


async def ensure(engine: Engine, name: str, user: User) -> tuple[str, User]:
    """The volume, made if need be, and the user that it was made for."""
    volume = _volume_of(check_name(name))
    own = {labels.MARK: labels.VERSION, _WORKSPACE: name, _USER: "{}:{}".format(*user)}
    with engine.translate_errors("create a volume"):
        made = await engine.api.volumes.create({"Name": volume, "Labels": own})  # type: ignore[no-untyped-call]
        found = (await made.show())["Labels"] or {}
    ids = re.fullmatch(r"(\d+):(\d+)", found.get(_USER, ""))
    if found.get(labels.MARK) != labels.VERSION or not ids:
        raise BackendError(
            f"the volume {quote(volume)} was not made by this version of hutch; "
            "upgrade hutch, or choose another name for the workspace"
        )
    return volume, (int(ids[1]), int(ids[2]))


async def create_container(
    engine: Engine, config: dict[str, Any], workspace: str | None
) -> Container:
    if workspace is None:
        return await engine.create(config)
    for _ in range(2):
        with contextlib.suppress(ConflictError):
            return await engine.create(config, _volume_of(workspace))
        await engine.remove_orphans()
    raise busy(workspace)


async def list_workspaces(socket: str | None) -> list[WorkspaceInfo]:
    where = endpoint.find(socket)
    query = urlencode({"filters": json.dumps({"label": [_WORKSPACE]})})
    found = (await endpoint.ask(where, f"/volumes?{query}") or {}).get("Volumes") or []
    own = {
        name: each
        for each in found
        if each["Name"] == _volume_of(name := each["Labels"][_WORKSPACE])
    }
    containers = await endpoint.ask(where, "/containers/json?all=1") if own else None
    held = {
        name for each in containers or () if not labels.is_orphan(each) for name in each["Names"]
    }
    return [
        WorkspaceInfo(name, "docker", _seconds(each.get("CreatedAt")), f"/{each['Name']}" in held)
        for name, each in sorted(own.items())
    ]


def _seconds(moment: str | None) -> float | None:
    try:
        return datetime.fromisoformat(moment or "").timestamp()
    except ValueError:
        return None


async def remove_workspace(socket: str | None, name: str) -> None:
    engine = await engine_at(endpoint.find(socket))
    await engine.remove_orphans()
    if not await engine.remove_volume(_volume_of(name)):
        raise busy(name)


async def export_workspace(socket: str | None, name: str, archive: WorkspaceArchive) -> None:
    engine = await engine_at(endpoint.find(socket))
    image = await _empty_image(engine)  # the original image may have been removed
    mount = {
        "Type": "volume",
        "Source": _volume_of(name),
        "Target": f"/{_FOLDER}",
        "ReadOnly": True,
    }
    config = {"Image": image, "Cmd": ["none"], "HostConfig": {"Mounts": [mount]}}
    with tempfile.TemporaryFile() as saved:
        try:
            holder = await create_container(engine, config, name)
            try:
                with _SparseWriter(io.FileIO(saved.fileno(), "w", closefd=False)) as writer:
                    await engine.download(holder, f"/{_FOLDER}", writer)
            finally:
                await engine.remove(holder)
        finally:
            with engine.translate_errors("remove an image", ignoring=(NOT_FOUND, CONFLICT)):
                await engine.api.images.delete(image)
        await event_loop.in_thread(_copy_members, saved, archive)


class _SparseWriter(io.BufferedWriter):
    """The engine sends a hole as zeros, however long it is. They must not fill the host's disk."""

    def write(self, data: Any) -> int:
        if data.count(0) < len(data):
            return super().write(data)
        self.truncate(self.seek(len(data), os.SEEK_CUR))
        return len(data)


async def _empty_image(engine: Engine) -> str:
    with engine.translate_errors("make an empty image"):
        params = {"fromSrc": "-", "changes": f"LABEL {labels.MARK}={labels.VERSION}"}
        empty = io.BytesIO(bytes(2 * tarfile.BLOCKSIZE))
        async with engine.request(
            "images/create", method="POST", params=params, data=empty
        ) as answer:
            return str(json.loads((await answer.read()).splitlines()[-1])["status"])


def _copy_members(saved: IO[bytes], archive: WorkspaceArchive) -> None:
    with tarfile.open(fileobj=saved) as source:
        for member in source:
            content = source.extractfile(member) if member.isfile() else None
            member.name = f".{member.name.removeprefix(_FOLDER)}"
            if member.islnk():
                member.linkname = f".{member.linkname.removeprefix(_FOLDER)}"
            archive.add(member, content)
