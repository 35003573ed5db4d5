"""A locked cgroup tree for one sandbox, where the caller may create cgroups."""

import asyncio
import os
import sys
from typing import TYPE_CHECKING

from hutch._launch import unsupported
from hutch._launch.cgroups.metered import why_no_cpus
from hutch._model.operations import Spec
from hutch._os import locked_dirs
from hutch._runtime import event_loop
from hutch._runtime.process_state import Descriptor, PerProcess

if TYPE_CHECKING:
    from hutch._launch.cgroups.cgroup_tree import CgroupTree

_NO_PACKAGES = "it cannot add a read-only folder to a sandbox that is running"

_probing = PerProcess(asyncio.Lock)
_probed: dict[str | None, tuple[bool, str | None]] = {}
"""By HUTCH_CGROUP: whether a sandbox gets a cgroup, and why `cpus` is unsupported if it is."""


class LockedCgroupTree:
    """`tree` is None where there is no place for one."""

    def __init__(self) -> None:
        self.tree: CgroupTree | None = None
        self.why_no_tree = "only Linux has cgroups"
        if sys.platform == "linux":
            from hutch._launch.cgroups import cgroup_tree, membership

            try:
                self.tree = cgroup_tree.CgroupTree.acquire()
            except membership.NoCgroupError as error:
                self.why_no_tree = str(error)
        self._locks = [Descriptor(lock) for lock in self.tree.locks] if self.tree else []

    def release(self) -> None:
        for path in self.tree.paths if self.tree else ():
            locked_dirs.remove_cgroups_once_empty(path)
        for lock in self._locks:
            lock.close()


async def unsupported_features(spec: Spec, *, can_mount: bool = False) -> dict[str, str]:
    """What no backend with a spawned guest can enforce here."""
    if (place := os.environ.get("HUTCH_CGROUP")) not in _probed:
        async with _probing.value:
            _probed[place] = _probed.get(place) or await event_loop.in_thread(_probe)
    reasons = unsupported.IMAGE | ({} if can_mount else {"packages": _NO_PACKAGES})
    return reasons | unsupported.common(spec, *_probed[place], can_mount=can_mount)


def _probe() -> tuple[bool, str | None]:
    locked = LockedCgroupTree()
    locked.release()
    return locked.tree is not None, why_no_cpus(locked.tree, locked.why_no_tree)
