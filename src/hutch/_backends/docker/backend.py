"""The `docker` and `gvisor` backends. Importing this costs little and needs no extra."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from hutch._backends.docker.options import OFFICIAL_IMAGES, Options, Pull, check_image
from hutch._model.error_text import quote, unknown
from hutch._model.errors import PolicyError
from hutch._model.frozen_map import FrozenMap
from hutch._model.operations import Spec
from hutch._model.optional_protocols import LazyWrapped

if TYPE_CHECKING:
    from hutch._model.backend import Connection
    from hutch._model.workspace_info import WorkspaceArchive, WorkspaceInfo

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@dataclass(frozen=True, init=False)
class Docker:
    """Runs each sandbox in a container of a Docker engine.

    Args:
        socket: The engine's socket or URL. Found as the `docker` command finds it, unless given.
        image: For sandboxes that name none. Otherwise the language picks an official image.
        pull: When to fetch the image: if it is "missing", "always", or "never".
        network: A network of the engine's for the containers to join. The code can reach all on it.
        labels: Put on the containers, beside hutch's own.
        runtime: An OCI runtime that the engine knows. "runsc" makes this the `gvisor` backend.
    """

    socket: str | None
    image: str | None
    pull: Pull
    network: str | None
    labels: Mapping[str, str]
    runtime: str | None

    _pulls_default_image = True

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        image: str | None = None,
        pull: Pull = "missing",
        network: str | None = None,
        labels: Mapping[str, str] | None = None,
        runtime: str | None = None,
    ) -> None:
        if pull not in (choices := ("missing", "always", "never")):
            raise unknown("pull policy", pull, choices)
        if network == "host":
            raise PolicyError("the host's network is the policy's to give; pass it network='host'")
        self.__dict__.update(
            socket=_parse_socket(socket),
            image=None if image is None else check_image(image),
            pull=pull,
            network=None if network == "none" else _parse_name(network, "network"),
            labels=_parse_labels(labels),
            runtime=_parse_name(runtime, "runtime"),
        )

    def _engine_backend(self) -> "EngineBackend":
        given = (self.socket, self.image, self.pull, self.network, self.labels, self.runtime)
        return EngineBackend(self.name, self.isolation, Options(*given, self._pulls_default_image))

    __wrapped__ = LazyWrapped(_engine_backend)

    @classmethod
    def python(cls, **options: Any) -> Self:
        """Return a backend on the official Python image."""
        return cls(**{"image": OFFICIAL_IMAGES["python"], **options})

    @classmethod
    def node(cls, **options: Any) -> Self:
        """Return a backend on the official Node image."""
        return cls(**{"image": OFFICIAL_IMAGES["node"], **options})

    @classmethod
    def deno(cls, **options: Any) -> Self:
        """Return a backend on the official Deno image."""
        return cls(**{"image": OFFICIAL_IMAGES["deno"], **options})

    @property
    def name(self) -> str:
        return "gvisor" if "runsc" in (self.runtime or "") else "docker"

    @property
    def isolation(self) -> str:
        return "vm" if self.name == "gvisor" else "container"

    async def check(self, spec: Spec) -> Mapping[str, str]:
        return await self.__wrapped__.check(spec)

    async def open(self, spec: Spec) -> "Connection":
        return await self.__wrapped__.open(spec)


class EngineBackend:
    """What `Docker` wraps, so that the optional protocols are not among its public names."""

    def __init__(self, name: str, isolation: str, options: Options) -> None:
        self.name = name
        self.isolation = isolation
        self._options = options

    async def check(self, spec: Spec) -> Mapping[str, str]:
        from hutch._backends.docker import unsupported

        return await unsupported.find(self._options, spec)

    async def slow_check(self, spec: Spec) -> None:
        if self._options.runtime:
            from hutch._backends.docker import startup

            await startup.probe_runtime(self._options, spec)

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.docker import startup

        return await startup.open_sandbox(self._options, spec)

    async def list_workspaces(self) -> "list[WorkspaceInfo]":
        from hutch._backends.docker import volumes

        return await volumes.list_workspaces(self._options.socket)

    async def export_workspace(self, name: str, archive: "WorkspaceArchive") -> None:
        from hutch._backends.docker import volumes

        await volumes.export_workspace(self._options.socket, name, archive)

    async def remove_workspace(self, name: str) -> None:
        from hutch._backends.docker import volumes

        await volumes.remove_workspace(self._options.socket, name)


def gvisor() -> Docker:
    return Docker(runtime="runsc")


class AutoDocker(Docker):
    """What `auto` tries. It pulls no image that the caller did not name."""

    _pulls_default_image = False


def auto_gvisor() -> Docker:
    return AutoDocker(runtime="runsc")


def _parse_socket(value: object) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if path is None:
        return None
    if not isinstance(path, str) or not path or "\0" in path:
        raise PolicyError(f"socket={quote(value)} must be a socket's path or an engine's URL")
    return path if "://" in path else f"unix://{os.path.abspath(os.path.expanduser(path))}"


def _parse_name(value: object, field: str) -> str | None:
    if value is None or (isinstance(value, str) and _NAME.fullmatch(value)):
        return value
    raise PolicyError(f"{field}={quote(value)} must be the name of one of the engine's {field}s")


def _parse_labels(labels: object) -> FrozenMap:
    labels = {} if labels is None else labels
    if not isinstance(labels, Mapping) or not all(
        isinstance(text, str) for pair in labels.items() for text in pair
    ):
        raise PolicyError(f"labels={quote(labels)} must map text to text")
    for name in labels:
        if name.partition(".")[0] in ("hutch", ""):
            raise PolicyError(f"label {quote(name)} is empty or one of hutch's own; rename it")
    return FrozenMap(dict(labels))
