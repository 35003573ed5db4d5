"""A locked cgroup tree for one sandbox, where the caller may create cgroups."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from hutch._backends.forks import Descriptor
from hutch._backends.guest.metered import why_no_cpus
from hutch._linux import claims

if TYPE_CHECKING:
    from hutch._linux.cgroup_tree import CgroupTree


class Claim:
    """`tree` is None where there is no place for one."""

    def __init__(self) -> None:
        self.tree: CgroupTree | None = None
        self.why_no_tree = "only Linux has cgroups"
        if sys.platform == "linux":
            from hutch._linux import cgroup_paths, cgroup_tree

            try:
                self.tree = cgroup_tree.CgroupTree.claim()
            except cgroup_paths.NoCgroupError as error:
                self.why_no_tree = str(error)
        self._locks = [Descriptor(lock) for lock in self.tree.locks] if self.tree else []

    def release(self) -> None:
        for path in self.tree.paths if self.tree else ():
            claims.remove_cgroups_once_empty(path)
        for lock in self._locks:
            lock.close()


def what_is_possible() -> tuple[bool, str | None]:
    """Whether a sandbox gets a cgroup, and why `cpus` cannot be limited if it cannot."""
    return _probe_support(os.environ.get("HUTCH_CGROUP"))


@cache
def _probe_support(_place: str | None) -> tuple[bool, str | None]:
    locked = Claim()
    locked.release()
    return locked.tree is not None, why_no_cpus(locked.tree, locked.why_no_tree)
