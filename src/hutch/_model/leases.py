"""Backends whose sandboxes live in another process, and so can be found again or left running."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol

from hutch._model.backend import Backend, Connection
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.operations import Spec

_NEEDS_A_SERVER = "needs a sandbox that lives in `hutch serve`; give backend=hutch.Remote(url)"


class Lease(NamedTuple):
    """A sandbox's id and metadata, and how long the server keeps it."""

    id: str
    metadata: Mapping[str, Any]
    ttl: float | None
    idle_timeout: float | None
    detach: bool
    emit: Callable[..., Awaitable[None]] | None = None
    """Receives the events that only the other process sees."""


class LeasingBackend(Protocol):
    async def _open_leased(self, spec: Spec, lease: Lease) -> Connection: ...

    async def _find(self, id: str) -> dict[str, Any]:
        """The keywords of a `Sandbox` that joins the one with this id."""


async def open_sandbox(backend: Backend, spec: Spec, lease: Lease) -> Connection:
    if hasattr(backend, "_open_leased"):
        connection: Connection = await backend._open_leased(spec, lease)
        return connection
    if lease.detach:
        raise PolicyError(f"detach=True {_NEEDS_A_SERVER}")
    return await backend.open(spec)


async def find_sandbox(id: str, backend: LeasingBackend) -> dict[str, Any]:
    if not isinstance(id, str):
        raise PolicyError(f"id={quote(id)} must be text: the `id` of the sandbox to find")
    if not hasattr(backend, "_open_leased"):
        raise PolicyError(f"connect {_NEEDS_A_SERVER}")
    return await backend._find(id)
