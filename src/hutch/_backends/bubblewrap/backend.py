"""The `bubblewrap` backend."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from hutch._launch.namespaces import diagnosis
from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec

if TYPE_CHECKING:
    from hutch._model.backend import Connection


class Bubblewrap:
    """The confinement of `native`, set up by `bwrap`, which a machine may allow but not Python.

    Its modules are imported on use, since only Linux can import them.
    """

    name = "bubblewrap"
    isolation = "container"

    def __init__(self) -> None:
        self._works = False

    def start_early(self, spec: Spec) -> bool:
        """There is nothing to start. False if this backend is known to be unavailable."""
        return not _quick_check()

    async def check(self, spec: Spec) -> Mapping[str, str]:
        if reason := _quick_check():
            raise BackendUnavailableError(reason)
        from hutch._backends.bubblewrap.command import probe
        from hutch._runtime import event_loop

        if not self._works and (failure := await event_loop.in_thread(probe)):
            raise BackendUnavailableError(failure)
        self._works = True
        from hutch._backends.bubblewrap.layout import unsupported_links
        from hutch._launch import unsupported
        from hutch._launch.spawned.cgroups import unsupported_features

        reasons = await unsupported_features(spec, can_mount=True)
        reasons |= await unsupported.host_folders(spec, unsupported_links)
        return reasons | unsupported.security(spec)

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.bubblewrap.bwrap_process import BubblewrapLaunch

        return await BubblewrapLaunch(spec).open()


@cache
def _quick_check() -> str | None:
    """Why it is unavailable, as far as is known without starting a process."""
    if reason := diagnosis.why_unsupported():
        return reason
    return diagnosis.explain("bwrap needs them") if diagnosis.is_blocked() else None
