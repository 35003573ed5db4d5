"""Finishing, and checking, the confinement that another program began."""

from __future__ import annotations

import os

from hutch._guest import libc
from hutch._linux import assurance

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.wire import Message


def seal(plan: Message, more_claims: dict[str, bool]) -> None:
    """Raises `OSError` for what does not hold: `firejail`, for one, may quietly do nothing."""
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.install_filter(bytes.fromhex(plan["filter"]))
    claims = {
        f"a new {kind} namespace": os.readlink(f"/proc/self/ns/{kind}") != callers
        for kind, callers in plan["namespaces"].items()
    }
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    claims |= assurance.privileges() | assurance.own_filter() | assurance.read_only_root()
    assurance.require(claims | more_claims)
