"""Package layers. A running container takes no new mount, and may not see the host's files.

So layers are uploaded to the runtime volume, which every container mounts read-only. The code
cannot list their folder there, and they have random names.
"""

import io
import tarfile
import tempfile
from collections.abc import Callable
from typing import IO

from hutch._backends.docker import runtime_volume
from hutch._backends.docker.engine import Container, Engine
from hutch._backends.docker.plan import ContainerPlan
from hutch._model.layers import Layer, Layers
from hutch._runtime import event_loop

_FOLDER = "packages"


class DockerLayers(Layers):
    def __init__(
        self,
        engine: Engine,
        plan: ContainerPlan,
        container: Container,
        locate: Callable[[str], str],
    ) -> None:
        super().__init__()
        self._engine = engine
        self._plan = plan
        self._container = container
        self._locate = locate

    def runtime(self, program: str) -> str:
        self._locate(program)  # raises if the image lacks it
        return f"image {self._plan.image.id}"

    async def show(self, layer: Layer) -> str:
        engine, plan = self._engine, self._plan
        path = f"{runtime_volume.MOUNT_POINT}/{_FOLDER}/{layer.name}"
        if await engine.download(self._container, f"{path}.complete", io.BytesIO()):
            return path
        mount, lock_name = plan.runtime_mount | {"ReadOnly": False}, f"hutch-layer-{layer.name}"
        async with runtime_volume.locked_holder(engine, plan.image.id, mount, lock_name) as holder:
            if not await engine.download(holder, f"{path}.complete", io.BytesIO()):
                with tempfile.TemporaryFile() as file:
                    await event_loop.in_thread(_pack, layer, file)
                    await engine.upload(holder, runtime_volume.MOUNT_POINT, file)
        return path


def _pack(layer: Layer, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        folder = tarfile.TarInfo(_FOLDER)
        folder.type, folder.mode = tarfile.DIRTYPE, 0o311
        archive.addfile(folder)
        layer.add_to(archive, f"{_FOLDER}/{layer.name}")
        archive.addfile(tarfile.TarInfo(f"{_FOLDER}/{layer.name}.complete"))
    file.seek(0)
