"""The `landlock` backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._backends.landlock.abi import usable_abi
from hutch._model.operations import Spec
from hutch._model.security import Security

if TYPE_CHECKING:
    from hutch._backends.interface import Connection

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
        from hutch._backends.landlock.recipe import LandlockRecipe
        from hutch._backends.warm import helpers

        helpers.start_early(LandlockRecipe.of(spec))
        return True

    async def check(self, spec: Spec) -> Mapping[str, str]:
        usable_abi()
        from hutch._backends import reactor
        from hutch._backends.host_folders import find_host_folders, needs_host_folders
        from hutch._backends.landlock.gaps import folder_gaps, network_gaps, scratch_gaps
        from hutch._backends.landlock.launch import LandlockLaunch
        from hutch._backends.landlock.recipe import LandlockRecipe
        from hutch._backends.warm import helpers, opening

        template = await opening.template_for(LandlockRecipe, LandlockLaunch, spec)
        unsupported = opening.common_gaps(template, spec) | network_gaps(spec)
        if has_host_folders := needs_host_folders(spec):
            host = await reactor.in_thread(find_host_folders, spec)
            unsupported |= folder_gaps(spec, host)
            unsupported |= scratch_gaps(spec, host, await template.scratch_folder())
        if spec.policy.security != Security():
            unsupported["security"] = (
                "its user, capabilities and filter are fixed; leave security= out"
            )
        elif helpers.is_host_root() and (
            has_host_folders or spec.workspace or not template.settings["other_user"]
        ):
            unsupported["security"] = _STAYS_ROOT
        return unsupported

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.landlock.launch import LandlockLaunch
        from hutch._backends.landlock.recipe import LandlockRecipe
        from hutch._backends.warm import opening

        return await opening.open_sandbox(LandlockRecipe, LandlockLaunch, spec)
