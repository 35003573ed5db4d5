"""Which version of Landlock can be used here."""

import errno
import os
import sys
from functools import cache

from hutch._model.error_text import quote
from hutch._model.errors import BackendUnavailableError, PolicyError

_MACHINES = ("x86_64", "aarch64")


def usable_abi() -> int:
    """The kernel's, or the lower one that HUTCH_LANDLOCK_ABI names in order to test it."""
    abi = _kernel_abi()
    if cap := os.environ.get("HUTCH_LANDLOCK_ABI"):
        if not cap.isdecimal():
            raise PolicyError(f"HUTCH_LANDLOCK_ABI={quote(cap)} must be a version, such as 4")
        abi = min(abi, int(cap))
    if abi < 3:  # before which any file could be truncated
        raise BackendUnavailableError(
            f"needs Landlock ABI 3 (Linux 6.2), and this is ABI {abi}; upgrade the kernel"
        )
    return abi


@cache
def _kernel_abi() -> int:
    if sys.platform != "linux" or os.uname().machine not in _MACHINES:
        raise BackendUnavailableError("needs Linux on x86-64 or arm64")
    from hutch._os import landlock

    try:
        return landlock.kernel_abi()
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            reason = "Landlock is switched off; add it to the kernel's `lsm=` boot parameter"
        else:
            reason = (
                "Landlock is missing from this kernel, or blocked by this container's seccomp "
                "profile; use Linux 6.2 or later, and Docker 23 or later"
            )
        raise BackendUnavailableError(reason) from None
