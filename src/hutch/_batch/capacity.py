"""How many jobs this machine can run at once without any being slowed by the others."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hutch._model.policy import Policy, limits_of

_OVERHEAD = 16 * 2**20  # a sandbox's guest, and the host's side of it
_CGROUPS = Path("/sys/fs/cgroup")


class Machine(NamedTuple):
    cpus: float
    memory: float
    """Available bytes."""

    def max_jobs(self, policy: Policy) -> int:
        cpus, memory = resources_per_job(policy)
        return max(1, int(min(self.cpus / cpus, self.memory / memory)))


def resources_per_job(policy: Policy) -> tuple[float, int]:
    """Never less than one CPU, as a backend may be unable to hold a job to less."""
    limits = limits_of(policy)
    return max(limits.cpus or 1, 1), (limits.memory or 0) + _OVERHEAD


def this_machine() -> Machine:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own_cgroups = _read(Path("/proc/self/cgroup"))
    return within_cgroups(Machine(cpus or 1, _available_memory()), own_cgroups, _CGROUPS)


def within_cgroups(machine: Machine, membership: str, root: Path) -> Machine:
    """A container sees the host's CPUs and memory, but may not use them all."""
    cpus, memory = machine
    for folder in _folders(membership, root):
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            cpus = min(cpus, quota[0] / quota[1])
        memory = min([memory, *_numbers(folder, "memory.max", "memory.limit_in_bytes")])
    return Machine(cpus, memory)


def _folders(membership: str, root: Path) -> Iterator[Path]:
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            own = Path(path.lstrip("/"))
            yield from (root / controllers / each for each in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Skips `max` and `-1`, which mean no limit."""
    return [int(word) for name in names for word in _read(folder / name).split() if word.isdigit()]


def _available_memory() -> float:
    for line in _read(Path("/proc/meminfo")).splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    if hasattr(os, "sysconf"):  # macOS does not say what is free
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    return math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
