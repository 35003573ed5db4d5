"""Resetting the state that a guest or a template inherits from its parent."""

import os
import resource


def discard_streams() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    os.close(null)


def forbid_core_dumps() -> None:
    # One byte, not none: that is the only limit at which Linux starts no core handler.
    limit = min(1, resource.getrlimit(resource.RLIMIT_CORE)[1] % 2**64)
    resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))
