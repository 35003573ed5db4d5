"""Finishing, and checking, the confinement that another program began."""

from __future__ import annotations

import os

from hutch._guest import libc, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.wire import Message


def seal(plan: Message, more_claims: dict[str, bool]) -> None:
    """Raises `OSError` for what does not hold: `firejail`, for one, may quietly do nothing."""
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.install_filter(bytes.fromhex(plan["filter"]))
    status = processes.read("/proc/self/status")
    claims = {
        f"a new {kind} namespace": os.readlink(f"/proc/self/ns/{kind}") != callers
        for kind, callers in plan["namespaces"].items()
    }
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    claims["no capabilities"] = all(
        b"Cap%s:\t%016x" % (kind, 0) in status for kind in (b"Eff", b"Prm", b"Bnd")
    )
    claims["a guest that is not dumpable"] = not libc.prctl(libc.PR_GET_DUMPABLE)
    claims["a read-only root"] = bool(os.statvfs("/").f_flag & os.ST_RDONLY)
    if failed := [claim for claim, holds in (claims | more_claims).items() if not holds]:
        raise OSError(None, f"a restriction did not take effect: {failed[0]}")
