"""What a sandbox's writable folders held at its start, to tell the user's from the code's."""

import os
import time
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hutch._host_folders.resolve import HostFolders


class Baseline(NamedTuple):
    """Plain values, so that it can be stored as JSON. Paths are the host's."""

    writable: dict[str, str]
    """Keyed by mount point inside."""
    named: list[str]
    """The git dirs that the policy lets the code change."""
    existing: dict[str, int]
    """The inodes of what git trusts, and the sandbox keeps read-only."""
    absent: list[str]
    """Paths that git would trust, such as a `core.hooksPath`, but that do not exist."""
    guarded: list[str]
    """What must keep its name, or the next sandbox would not find it to hide or protect it."""
    time: float

    @classmethod
    def of(cls, host: "HostFolders") -> "Baseline":
        trusted = {*host.git.trusted, *map(os.path.realpath, host.git.trusted)}
        existing = {path: os.lstat(path).st_ino for path in trusted if os.path.lexists(path)}
        places = (*host.hidden, *host.protected, *host.pinned)
        return cls(
            writable={each.inside: each.host for each in host.shown if each.writable},
            named=sorted(host.git.named),
            existing=existing,
            absent=sorted(set(map(os.path.realpath, trusted)) - existing.keys()),
            guarded=[*map(host.source, places), *(each.host for each in host.shown)],
            time=time.time(),
        )
