"""The `native` backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hutch._backends.native.diagnosis import explain, is_blocked, remedy, unsupported
from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec

if TYPE_CHECKING:
    from hutch._backends.interface import Connection


class Native:
    """Namespaces, cgroups and seccomp on the host's own kernel.

    Its modules are imported on use, since only Linux can import them.
    """

    name = "native"
    isolation = "container"

    def __init__(self) -> None:
        self._unsupported = unsupported()
        if not self._unsupported and is_blocked():  # without starting a helper to see it fail
            self._unsupported = explain("they are switched off or filtered")

    def remedy(self) -> str | None:
        """What `hutch doctor` shows when this backend is unavailable."""
        return None if self._unsupported else remedy()

    def start_early(self, spec: Spec) -> bool:
        """False if this backend is already known to be unavailable."""
        if self._unsupported:
            return False
        from hutch._backends.native.recipe import NativeRecipe
        from hutch._backends.warm import helpers

        helpers.start_early(NativeRecipe.of(spec))
        return True

    async def check(self, spec: Spec) -> Mapping[str, str]:
        if self._unsupported:
            raise BackendUnavailableError(self._unsupported)
        from hutch._backends.native.launch import NativeLaunch
        from hutch._backends.native.recipe import NativeRecipe
        from hutch._backends.warm import opening
        from hutch._backends.warm.shape import Shape

        template = await opening.template_for(NativeRecipe, NativeLaunch, spec)
        reasons = opening.common_gaps(template, spec, can_mount=True)
        security = spec.policy.security
        if security.seccomp_profile not in (None, "unconfined") and not security.no_new_privileges:
            reasons["security"] = "a seccomp_profile needs no_new_privileges; leave that on"
        if not security.read_only_root and (spec.workspace or not Shape.of(spec).fits_in_memory):
            reasons["security"] = (
                "read_only_root=False needs a disk in memory; keep disk within 256m"
            )
        return reasons

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.native.launch import NativeLaunch
        from hutch._backends.native.recipe import NativeRecipe
        from hutch._backends.warm import opening

        return await opening.open_sandbox(NativeRecipe, NativeLaunch, spec)
