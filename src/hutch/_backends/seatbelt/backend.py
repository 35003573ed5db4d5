"""The `seatbelt` backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec

if TYPE_CHECKING:
    from hutch._backends.interface import Connection

_NEEDS_MACOS = "it needs macOS; use another backend here"


class Seatbelt:
    """macOS's own sandbox, with a profile that denies whatever the policy does not allow."""

    name = "seatbelt"
    isolation = "process"

    async def check(self, spec: Spec) -> Mapping[str, str]:
        raise BackendUnavailableError(_NEEDS_MACOS)

    async def open(self, spec: Spec) -> "Connection":
        raise BackendUnavailableError(_NEEDS_MACOS)
