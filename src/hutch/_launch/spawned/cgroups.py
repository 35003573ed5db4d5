"""A locked cgroup tree for one sandbox, where the caller may create cgroups."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from hutch._launch.cgroups.metered import why_no_cpus
from hutch._os import locked_dirs
from hutch._runtime.process_state import Descriptor

if TYPE_CHECKING:
    from hutch._launch.cgroups.cgroup_tree import CgroupTree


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


def probe_support() -> tuple[bool, str | None]:
    """Whether a sandbox gets a cgroup, and why `cpus` cannot be limited if it cannot."""
    return _probe_support(os.environ.get("HUTCH_CGROUP"))


@cache
def _probe_support(_place: str | None) -> tuple[bool, str | None]:
    locked = LockedCgroupTree()
    locked.release()
    return locked.tree is not None, why_no_cpus(locked.tree, locked.why_no_tree)
