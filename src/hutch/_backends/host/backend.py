"""The `host` backend."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec

if TYPE_CHECKING:
    from hutch._model.backend import Connection

_NO_ISOLATION = "it isolates nothing, so the code can do whatever the caller can"


class Host:
    """Limits, a clean environment and cleanup, for code that is trusted.

    Its modules are imported on use, since Windows cannot import them.
    """

    name = "host"
    isolation = "none"

    async def check(self, spec: Spec) -> Mapping[str, str]:
        if not hasattr(os, "fork"):
            raise BackendUnavailableError("needs fork, which Windows lacks; run hutch in WSL")
        from hutch._launch.spawned.cgroups import unsupported_features

        policy = spec.policy
        missing = ["filesystem", "security"]
        missing += [name for name in ("read", "write", "hide") if getattr(policy, name)]
        missing += [] if policy.network == "host" else ["network"]
        return await unsupported_features(spec) | dict.fromkeys(missing, _NO_ISOLATION)

    async def open(self, spec: Spec) -> "Connection":
        from hutch._launch.spawned.in_place import InPlaceLaunch

        return await InPlaceLaunch(spec).open()
