"""The `microvm` backend. Importing this costs little, on any system."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from hutch._model.error_text import unknown
from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec
from hutch._wire.vm_layout import KVM_DEVICE

if TYPE_CHECKING:
    from hutch._model.backend import Connection

_ACCELERATORS = ("auto", "kvm", "tcg")


@dataclass(frozen=True)
class MicroVM:
    """Runs each sandbox in a QEMU microVM of its own. `hutch image build vm` prepares the kernel.

    Args:
        accel: "kvm"; "tcg", which is software emulation; or "auto", for KVM where this user may
            use it and emulation otherwise. Unless given, HUTCH_VM_ACCEL, and failing that "auto".
    """

    accel: Literal["auto", "kvm", "tcg"] | None = None

    name: ClassVar[str] = "microvm"
    isolation: ClassVar[str] = "vm"
    slow_to_start: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.accel not in (None, *_ACCELERATORS):
            raise unknown("accel", self.accel, _ACCELERATORS)

    def _uses_kvm(self) -> bool:
        """Nothing is opened to find out, and with "tcg" the device is not even looked at."""
        wanted = self.accel or os.environ.get("HUTCH_VM_ACCEL", "").strip().lower() or "auto"
        if wanted not in _ACCELERATORS:
            raise BackendUnavailableError(str(unknown("HUTCH_VM_ACCEL", wanted, _ACCELERATORS)))
        usable = wanted != "tcg" and os.access(KVM_DEVICE, os.R_OK | os.W_OK)
        if wanted == "kvm" and not usable:
            raise BackendUnavailableError(
                f"this user cannot use {KVM_DEVICE}; turn virtualisation on and join the group "
                "kvm, or emulate with hutch.MicroVM(accel='tcg')"
            )
        return usable

    async def check(self, spec: Spec) -> Mapping[str, str]:
        require_platform()
        from hutch._backends.microvm import startup

        return await startup.find_unsupported(spec, kvm=self._uses_kvm())

    async def open(self, spec: Spec) -> "Connection":
        from hutch._backends.microvm import startup

        return await startup.open_sandbox(spec, kvm=self._uses_kvm())


def require_platform() -> None:
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise BackendUnavailableError("it needs Linux on x86-64; use docker or wasm")
