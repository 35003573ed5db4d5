"""The `bubblewrap` backend."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from hutch._backends.native import diagnosis
from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec
from hutch._model.security import Security

if TYPE_CHECKING:
    from hutch._backends.interface import Connection


class Bubblewrap:
    """What `native` shows and forbids, set up by `bwrap`, which a machine may trust above Python.

    Its modules are imported on use, since only Linux can import them.
    """

    name = "bubblewrap"
    isolation = "container"

    def __init__(self) -> None:
        self._works = False

    def start_early(self, spec: Spec) -> bool:
        """There is nothing to start. False if it is plain that this backend will not be the one."""
        return not _plain_obstacle()

    async def check(self, spec: Spec) -> Mapping[str, str]:
        if obstacle := _plain_obstacle():
            raise BackendUnavailableError(obstacle)
        from hutch._backends import reactor
        from hutch._backends.bubblewrap.command import probe

        if not self._works and (failure := await reactor.in_thread(probe)):
            raise BackendUnavailableError(failure)
        self._works = True
        from hutch._backends.bubblewrap.layout import link_gaps
        from hutch._backends.host_folders import find_host_folders, needs_host_folders
        from hutch._backends.spawned.opening import common_gaps
        from hutch._backends.spawned.wrapper import FIXED_SECURITY

        gaps = common_gaps(spec, can_mount=True)
        del gaps["packages"]
        if needs_host_folders(spec):
            gaps |= link_gaps(spec, await reactor.in_thread(find_host_folders, spec))
        if spec.policy.security != Security():
            gaps["security"] = FIXED_SECURITY
        return gaps

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.bubblewrap.launch import BubblewrapLaunch
        from hutch._backends.spawned.opening import open_sandbox

        return await open_sandbox(BubblewrapLaunch(spec))


@cache
def _plain_obstacle() -> str | None:
    """What can be told without starting a process."""
    if reason := diagnosis.unsupported():
        return reason
    return diagnosis.explain("bwrap needs them") if diagnosis.is_blocked() else None
