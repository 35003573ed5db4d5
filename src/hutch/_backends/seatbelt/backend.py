"""The `seatbelt` backend."""

import asyncio
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec
from hutch._model.security import Security
from hutch._runtime import event_loop
from hutch._runtime.process_state import PerProcess

if TYPE_CHECKING:
    from hutch._model.backend import Connection

_self_check: PerProcess[asyncio.Task[None] | None] = PerProcess(lambda: None)


class Seatbelt:
    """macOS's own sandbox, with a profile that denies whatever the policy does not allow.

    Its modules are imported on use, since Windows cannot import them.
    """

    name = "seatbelt"
    isolation = "process"

    async def check(self, spec: Spec) -> Mapping[str, str]:
        await _require_self_check()
        from hutch._launch.spawned.cgroups import unsupported_features

        return await unsupported_features(spec) | unsupported_on_macos(spec)

    async def open(self, spec: Spec) -> "Connection":
        await _require_self_check()
        from hutch._backends.seatbelt.sandbox_exec import SeatbeltLaunch

        return await SeatbeltLaunch(spec).open()


def unsupported_on_macos(spec: Spec) -> dict[str, str]:
    from hutch._launch.without_mounts import unsupported_network, unsupported_remapping

    unsupported = unsupported_network(spec) | unsupported_remapping(spec)
    unsupported |= {
        "cpus": "macOS cannot hold processes to a share of the CPU; limit cpu_time",
        "preload": "there is no warm start on macOS; leave preload= out",
    }
    if spec.policy.security != Security():
        unsupported["security"] = "its user and profile are fixed; leave security= out"
    elif os.geteuid() == 0:
        unsupported["security"] = "the code would stay root; run hutch as an ordinary user"
    return unsupported


async def _require_self_check() -> None:
    if sys.platform != "darwin":
        raise BackendUnavailableError("it needs macOS")
    from hutch._backends.seatbelt.sandbox_exec import SeatbeltLaunch
    from hutch._backends.seatbelt.self_check import verify_containment

    if _self_check.value is None:
        _self_check.value = event_loop.background(verify_containment(SeatbeltLaunch))
    try:
        await asyncio.shield(_self_check.value)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(*error.args) from None
