"""Checking that restrictions took effect.

A wrapper, or a filter that hutch itself runs under, can report success and do nothing.
"""

from __future__ import annotations

import os
import resource

from hutch._os import libc, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection


def require(checks: dict[str, bool]) -> None:
    """Raises `OSError` for the first check that failed."""
    for restriction, holds in checks.items():
        if not holds:
            raise OSError(None, f"a restriction did not take effect: {restriction}")


def privileges(
    kept: Collection[int] = (), *, bounded: bool = True, no_new: bool = True
) -> dict[str, bool]:
    """The checks for every guest. Only a process that had privileges can be `bounded`."""
    status = processes.read("/proc/self/status")
    held = sum(1 << capability for capability in kept)
    sets = (b"Eff", b"Prm", b"Bnd") if bounded else (b"Eff", b"Prm")
    return {
        "dropping capabilities": all(b"\nCap%s:\t%016x\n" % (s, held) in status for s in sets),
        "no_new_privs": not no_new or b"\nNoNewPrivs:\t1\n" in status,
        "a guest that is not dumpable": not libc.prctl(libc.PR_GET_DUMPABLE),
    }


def own_filter() -> dict[str, bool]:
    """/proc would not tell hutch's filter from one that was inherited, as in any container."""
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (2, 1))  # invalid, but the filter fakes success
    except ValueError:
        return {"the seccomp filter": False}
    return {"the seccomp filter": True}


def read_only_root() -> dict[str, bool]:
    return {"a read-only root": bool(os.statvfs("/").f_flag & os.ST_RDONLY)}
