"""The volume from which the guest runs, whatever the image holds. It is filled once and kept."""

from __future__ import annotations

import asyncio
import hashlib
import io
import os
import subprocess
import sys
import tarfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hutch._backends.docker import images, labels
from hutch._backends.docker.api_errors import NOT_FOUND, ConflictError
from hutch._backends.docker.clients import shared
from hutch._backends.docker.facts import EngineFacts
from hutch._backends.docker.options import OFFICIAL_IMAGES, Pull
from hutch._model.errors import BackendError
from hutch._runtime import event_loop
from hutch._runtime.package_files import PACKAGE

if TYPE_CHECKING:
    from hutch._backends.docker.engine import Container, Engine

MOUNT_POINT = "/.hutch"
SHIMS = f"{MOUNT_POINT}/stand-ins"
COMMAND = (
    *(f"{MOUNT_POINT}/loader", "--library-path", f"{MOUNT_POINT}/lib"),
    *(f"{MOUNT_POINT}/bin/python", "-I", "-S", "-B", "-X", "utf8", f"{MOUNT_POINT}/guest.py"),
)

_PACKAGE = Path(PACKAGE)
_GUEST_PACKAGES = ("_guest", "_os", "_wire")
_PACKER = "_backends/docker/pack.py"
_INSTALLATION = "hutch.runtime"
_LOCK_POLL = 0.1


class RuntimeVolume:
    def __init__(self, engine: Engine, facts: EngineFacts, pull: Pull) -> None:
        self._engine = engine
        self._pull: Pull = "never" if pull == "never" else "missing"
        self._packs_here = can_pack_here(facts)
        python = (
            f"{sys.version} {sys.base_prefix}" if self._packs_here else OFFICIAL_IMAGES["python"]
        )
        self._name = f"hutch-runtime-{_digest(python.encode(), _source_digest())}"
        self._labels = {
            labels.MARK: labels.VERSION,
            _INSTALLATION: _digest(python.encode(), bytes(_PACKAGE)),
        }

    def mount(self, *, writable: bool = False) -> dict[str, Any]:
        return {
            "Type": "volume",
            "Source": self._name,
            "Target": MOUNT_POINT,
            "ReadOnly": not writable,
            "VolumeOptions": {"NoCopy": True, "Labels": self._labels},
        }

    async def exists(self) -> bool:
        """It may be only partly filled; checking that before every start is too slow."""
        with self._engine.translate_errors("inspect a volume", ignoring=(NOT_FOUND,)):
            await self._engine.api.volumes.get(self._name)  # type: ignore[no-untyped-call]
            return True
        return False

    async def fill(self, image: str) -> None:
        """Does nothing if it is already complete. Any `image` will do."""
        await shared((self._engine, self._name), lambda: self._fill_locked(image), keep=False)

    async def _fill_locked(self, image: str) -> None:
        engine = self._engine
        async with locked_holder(engine, image, self.mount(writable=True), self._name) as holder:
            if not await engine.download(holder, f"{MOUNT_POINT}/complete", io.BytesIO()):
                await engine.upload(holder, MOUNT_POINT, io.BytesIO(await self._pack()))
                await self._remove_outdated()

    async def _pack(self) -> bytes:
        if self._packs_here:
            return await event_loop.in_thread(_pack_here)
        image = await images.ensure(self._engine, OFFICIAL_IMAGES["python"], self._pull)
        return await _pack_in(self._engine, image.id)

    async def _remove_outdated(self) -> None:
        """Volumes from this installation's earlier versions. The engine keeps any in use."""
        with self._engine.translate_errors("list volumes"):
            own = {"label": f"{_INSTALLATION}={self._labels[_INSTALLATION]}"}
            found = await self._engine.api.volumes.list(filters=own)  # type: ignore[no-untyped-call]
        for name in {each["Name"] for each in found["Volumes"] or ()} - {self._name}:
            await self._engine.remove_volume(name)


@asynccontextmanager
async def locked_holder(
    engine: Engine, image: str, mount: dict[str, Any], name: str
) -> AsyncIterator[Container]:
    """A holder container whose name serves as a cross-process lock."""
    async with AsyncExitStack() as stack:
        while True:
            with suppress(ConflictError):
                holder = await stack.enter_async_context(engine.holder(image, [mount], name))
                break
            await engine.remove_orphans()
            await asyncio.sleep(_LOCK_POLL)
        yield holder


def can_pack_here(facts: EngineFacts) -> bool:
    is_interpreter = bool(sys.executable) and not getattr(sys, "frozen", False)
    same_platform = sys.platform == "linux" and os.uname().machine == facts.machine
    return is_interpreter and same_platform and sys.implementation.name == "cpython"


def _pack_here() -> bytes:
    command = [sys.executable, "-I", "-S", "-B", str(_PACKAGE / _PACKER), str(_PACKAGE.parent)]
    packed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if packed.returncode:
        raise _cannot_pack(packed.stderr)
    return packed.stdout


async def _pack_in(engine: Engine, image: str) -> bytes:
    sources = io.BytesIO()
    with tarfile.open(fileobj=sources, mode="w") as archive:
        for path in _sources():
            archive.add(_PACKAGE / path, f"hutch/{path}")
    sources.seek(0)
    container = await engine.create(
        {
            "Image": image,
            "Entrypoint": ["python3", "-I", "-S", "-B", f"/opt/hutch/{_PACKER}", "/opt"],
            "User": "0",
            "HostConfig": {"NetworkMode": "none", "LogConfig": {"Type": "none"}},
        }
    )
    output = {1: bytearray(), 2: bytearray()}
    try:
        await engine.upload(container, "/opt", sources)
        with engine.translate_errors("pack the guest's runtime"):
            async with container.attach(stdout=True, stderr=True) as stream:
                await container.start()
                while message := await stream.read_out():
                    output[message.stream] += message.data
            if (await container.wait())["StatusCode"]:
                raise _cannot_pack(bytes(output[2]))
    finally:
        await engine.remove(container)
    return bytes(output[1])


def _cannot_pack(stderr: bytes) -> BackendError:
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return BackendError(f"cannot pack the guest's runtime: {last_line!r}; use another Python build")


def _sources() -> list[str]:
    paths = (path for name in _GUEST_PACKAGES for path in _PACKAGE.glob(f"{name}/**/*.py"))
    guest = sorted(str(path.relative_to(_PACKAGE)) for path in paths)
    return ["__init__.py", "_c_modules.py", _PACKER, *guest]


@cache
def _source_digest() -> bytes:
    return _digest(*((_PACKAGE / path).read_bytes() for path in _sources())).encode()


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
