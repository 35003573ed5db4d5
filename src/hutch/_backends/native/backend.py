"""The `native` backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._backends.native.diagnosis import unsupported
from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec

if TYPE_CHECKING:
    from hutch._backends.interface import Connection


class Native:
    """Namespaces, cgroups and seccomp on the host's own kernel."""

    name = "native"
    isolation = "container"

    def __init__(self) -> None:
        self._unsupported = unsupported()

    async def check(self, spec: Spec) -> Mapping[str, str]:
        if self._unsupported:
            raise BackendUnavailableError(self._unsupported)
        from hutch._backends.native import opening  # which only Linux can import

        return await opening.gaps(spec)

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.native import opening

        return await opening.open_sandbox(spec)
