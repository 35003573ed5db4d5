"""Opening and finding the sandboxes that live in another process."""

from typing import Any

from hutch._model.backend import Backend, Connection
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.leases import Lease
from hutch._model.operations import Spec
from hutch._model.optional_protocols import Leasing, optional

_NEEDS_A_SERVER = "needs a sandbox that lives in `hutch serve`; give backend=hutch.Remote(url)"


async def open_sandbox(backend: Backend, spec: Spec, lease: Lease) -> Connection:
    if server := optional(backend, Leasing):
        with server.leasing(lease):
            return await backend.open(spec)
    if lease.detach:
        raise PolicyError(f"detach=True {_NEEDS_A_SERVER}")
    return await backend.open(spec)


async def find_sandbox(id: str, backend: Backend) -> dict[str, Any]:
    if not isinstance(id, str):
        raise PolicyError(f"id={quote(id)} must be text: the `id` of the sandbox to find")
    if not (server := optional(backend, Leasing)):
        raise PolicyError(f"connect {_NEEDS_A_SERVER}")
    return await server.find_sandbox(id, backend)
