"""The `firejail` backend."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._launch.namespaces.diagnosis import why_unsupported
from hutch._model.error_text import quote
from hutch._model.errors import BackendError, BackendUnavailableError, PolicyError
from hutch._model.operations import Spec
from hutch._model.policy import Policy
from hutch._runtime import resource_errors

if TYPE_CHECKING:
    from hutch._host_folders.resolve import HostFolders
    from hutch._model.backend import Connection

# firejail gives up if a mount or file of the host's comes or goes while it walks them: one start
# in five while containers are starting. No code has run by then.
_LOST_RACE = re.compile(r"invalid [\w-]+ mount|No such file or directory")
_RETRIES = 15
_RETRIES_OF_ANY_ERROR = 2  # it has other words for the rarer races


class Firejail:
    """The host's files with most of them covered, in namespaces that a set-uid program makes.

    Its modules are imported on use, since only Linux can import them.
    """

    name = "firejail"
    isolation = "process"

    def __init__(self) -> None:
        self._failure = why_unsupported()
        self._probed = False

    async def check(self, spec: Spec) -> Mapping[str, str]:
        await self._probe()
        from hutch._launch import unsupported
        from hutch._launch.spawned.cgroups import unsupported_features
        from hutch._launch.without_mounts import unsupported_network

        reasons = await unsupported_features(spec) | unsupported_network(spec)
        reasons |= await unsupported.host_folders(spec, _unsupported_paths)
        if os.geteuid() == 0:
            reasons["security"] = "the code would stay root; run hutch as an ordinary user"
        return reasons | unsupported.security(spec)

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.firejail.firejail_process import FirejailLaunch

        for retries in range(_RETRIES):
            try:
                return await FirejailLaunch(spec).open()
            except BackendError as error:
                if retries >= _RETRIES_OF_ANY_ERROR and not _LOST_RACE.search(str(error)):
                    raise
        return await FirejailLaunch(spec).open()

    async def _probe(self) -> None:
        """Starts a whole sandbox: in a container, firejail runs a command unconfined."""
        if not self._failure and not self._probed:
            from hutch._launch.spawned import wrapper

            wrapper.find("firejail", "firejail")
            try:
                await (await self.open(Spec(Policy()))).close()
            except (BackendError, PolicyError) as error:
                if getattr(error.__cause__, "errno", None) in resource_errors.TRANSIENT_ERRNOS:
                    raise
                self._failure = f"it does not work here ({error}); use another backend"
            self._probed = True
        if self._failure:
            raise BackendUnavailableError(self._failure)


def _unsupported_paths(spec: Spec, host: "HostFolders") -> dict[str, str]:
    from hutch._backends.firejail.profile import can_expose, covered_part
    from hutch._launch.without_mounts import unsupported_folders

    reasons = unsupported_folders(spec, host)
    named = {"read": spec.policy.read.values(), "write": spec.policy.write.values()}
    for field, paths in (*named.items(), ("project", filter(None, [spec.project]))):
        for path in paths:
            if not can_expose(path) or os.path.realpath(path) != path:
                reasons[field] = (
                    f"it cannot expose {quote(path)}; give a path with no link or special "
                    "character in it, below a top folder other than /usr, /run and /sys"
                )
            elif part := covered_part(path):
                reasons[field] = f"it would cover {quote(part)} with an empty folder of its own"
            elif field != "read" and os.stat(path).st_uid != os.geteuid():
                reasons[field] = f"it can make {quote(path)} writable only for its owner"
    return reasons
