"""A sandbox's own claim on cgroups, where the caller may make some."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from hutch._backends.forks import Descriptor
from hutch._linux import claims

if TYPE_CHECKING:
    from hutch._linux.cgroup_tree import CgroupTree


class Claim:
    """`tree` is None where there is no place for one."""

    def __init__(self) -> None:
        self.tree: CgroupTree | None = None
        if sys.platform == "linux":
            from hutch._linux import cgroup_tree

            self.tree = cgroup_tree.CgroupTree.claim()
        self._locks = [Descriptor(lock) for lock in self.tree.locks] if self.tree else []

    def give_up(self) -> None:
        for path in self.tree.paths if self.tree else ():
            claims.remove_cgroups_once_empty(path)
        for lock in self._locks:
            lock.close()


def can_limit_cpu() -> bool:
    return _can_limit_cpu(os.environ.get("HUTCH_CGROUP"))


@cache
def _can_limit_cpu(_place: str | None) -> bool:
    claim = Claim()
    claim.give_up()
    return bool(claim.tree and claim.tree.limits_cpu)
