"""Finishing, and checking, the confinement that another program began."""

from __future__ import annotations

import os

from hutch._guest.confine import verify
from hutch._guest.server.limits import socket_buffers
from hutch._os import libc, real_paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._wire.framing import Message


def check_mounts(plan: Message) -> dict[str, bool]:
    """A wrapper follows symlinks, which another sandbox may have created since planning."""
    return {
        f"mounting {path}, and nothing in its place": _is_mounted(path, identity)
        for path, identity in plan["identities"].items()
    }


def _is_mounted(path: str, identity: list[int]) -> bool:
    try:
        is_read_only = bool(os.statvfs(path).f_flag & os.ST_RDONLY)
        return real_paths.identity(path) == identity and is_read_only
    except OSError:
        return False


def finish_confinement(plan: Message, extra_checks: dict[str, bool]) -> None:
    """Raises `OSError` if a check fails: `firejail`, for one, may silently do nothing."""
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.prctl(libc.PR_SET_DUMPABLE, 0)  # which the filter ignores
    socket_buffers.open_interface()
    libc.install_filter(bytes.fromhex(plan["filter"]))
    checks = {
        f"a new {kind} namespace": os.readlink(f"/proc/self/ns/{kind}") != callers
        for kind, callers in plan["namespaces"].items()
    }
    checks |= verify.privileges() | verify.own_filter() | verify.read_only_root()
    verify.require(checks | extra_checks)
