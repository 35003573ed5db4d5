"""The `landlock` backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._backends.landlock.abi import usable_abi
from hutch._model.operations import Spec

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
        from hutch._host_folders.resolve import HostFolders, needs_host_folders
        from hutch._launch import unsupported, without_mounts
        from hutch._launch.forked import helpers, startup

        template = await startup.template_for(LandlockTemplateKey, LandlockLaunch, spec)
        scratch = await template.scratch_folder()

        def check_folders(spec: Spec, host: HostFolders) -> dict[str, str]:
            reasons = without_mounts.unsupported_folders(spec, host)
            return reasons | without_mounts.unsupported_scratch_access(spec, host, scratch)

        reasons = startup.unsupported_features(template, spec)
        reasons |= without_mounts.unsupported_network(spec)
        reasons |= await unsupported.host_folders(spec, check_folders)
        if helpers.is_host_root() and (
            needs_host_folders(spec) or spec.workspace or not settings_of(template)["other_user"]
        ):
            reasons["security"] = _STAYS_ROOT
        return reasons | unsupported.security(spec)

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.landlock.landlocked_guest import LandlockLaunch
        from hutch._backends.landlock.landlocked_template import LandlockTemplateKey
        from hutch._launch.forked import startup

        return await startup.open_sandbox(LandlockTemplateKey, LandlockLaunch, spec)
