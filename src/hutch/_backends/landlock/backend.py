"""The `landlock` backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._backends.landlock.abi import usable_abi
from hutch._model.operations import Spec
from hutch._model.security import Security

if TYPE_CHECKING:
    from hutch._model.backend import Connection

_STAYS_ROOT = (
    "the code would stay root, though with no capability, since another user could not reach "
    "the interpreter or the folders shown; run hutch as an ordinary user"
)


class Landlock:
    """Landlock, seccomp and a watchdog, with no namespace and no privilege.

    Its modules are imported on use, since only Linux can import them.
    """

    name = "landlock"
    isolation = "process"

    def start_early(self, spec: Spec) -> bool:
        usable_abi()
        from hutch._backends.landlock.landlocked_template import LandlockTemplateKey
        from hutch._launch.forked import helpers

        helpers.start_early(LandlockTemplateKey.of(spec))
        return True

    async def check(self, spec: Spec) -> Mapping[str, str]:
        usable_abi()
        from hutch._backends.landlock.landlocked_guest import LandlockLaunch
        from hutch._backends.landlock.landlocked_template import LandlockTemplateKey, settings_of
        from hutch._host_folders.resolve import find_host_folders, needs_host_folders
        from hutch._launch.forked import helpers, startup
        from hutch._launch.sandbox_key import FIXED_SECURITY
        from hutch._launch.without_mounts import (
            unsupported_folders,
            unsupported_network,
            unsupported_scratch_access,
        )
        from hutch._runtime import event_loop

        template = await startup.template_for(LandlockTemplateKey, LandlockLaunch, spec)
        unsupported = startup.unsupported_features(template, spec) | unsupported_network(spec)
        if has_host_folders := needs_host_folders(spec):
            host = await event_loop.in_thread(find_host_folders, spec)
            unsupported |= unsupported_folders(spec, host)
            unsupported |= unsupported_scratch_access(spec, host, await template.scratch_folder())
        if spec.policy.security != Security():
            unsupported["security"] = FIXED_SECURITY
        elif helpers.is_host_root() and (
            has_host_folders or spec.workspace or not settings_of(template)["other_user"]
        ):
            unsupported["security"] = _STAYS_ROOT
        return unsupported

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.landlock.landlocked_guest import LandlockLaunch
        from hutch._backends.landlock.landlocked_template import LandlockTemplateKey
        from hutch._launch.forked import startup

        return await startup.open_sandbox(LandlockTemplateKey, LandlockLaunch, spec)
