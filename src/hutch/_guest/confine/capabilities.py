"""Dropping capabilities."""

from __future__ import annotations

import errno
from struct import pack

from hutch._os import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_CAPABILITY_VERSION = 0x20080522
_AMBIENT_RAISE = 2

_capset = libc.function("capset", 2)


def limit_bounding_set(kept: Collection[int]) -> None:
    for capability in range(64):
        try:
            if capability not in kept:
                libc.prctl(libc.PR_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno == errno.EINVAL:  # past this kernel's last capability
                return
            raise


def set_capabilities(kept: Collection[int]) -> None:
    """Set the effective, permitted, inheritable and ambient sets to exactly these."""
    high, low = divmod(sum(1 << capability for capability in kept), 1 << 32)
    _capset(pack("Ii", _CAPABILITY_VERSION, 0), pack("6I", low, low, low, high, high, high))
    for capability in kept:
        libc.prctl(libc.PR_CAP_AMBIENT, _AMBIENT_RAISE, capability)
