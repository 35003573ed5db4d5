"""What every backend with a spawned guest is unable to enforce, and opening a sandbox on one."""

import asyncio

from hutch._backends import reactor
from hutch._backends.guest.connection import GuestConnection
from hutch._backends.spawned import cgroups
from hutch._backends.spawned.launch import SpawnedLaunch
from hutch._backends.warm.shape import most_open_files
from hutch._model.operations import Spec


def common_gaps(spec: Spec) -> dict[str, str]:
    gaps = {"image": "it runs the host's programs, not images"}
    gaps["packages"] = "it cannot add a read-only folder to a sandbox that is running"
    if not cgroups.can_limit_cpu():
        gaps["cpus"] = "that takes a delegated cgroup, named in HUTCH_CGROUP; or limit cpu_time"
    if (spec.policy._limits.open_files or 0) > (most := most_open_files()):
        gaps["open_files"] = f"this process's own hard limit is {most}; raise `ulimit -Hn`"
    return gaps


async def open_sandbox(launch: SpawnedLaunch) -> GuestConnection:
    opening = reactor.background(_open(launch))
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        reactor.background(_close_once_open(opening))
        raise


async def _open(launch: SpawnedLaunch) -> GuestConnection:
    await launch.start()
    return GuestConnection(launch)


async def _close_once_open(opening: asyncio.Task[GuestConnection]) -> None:
    await (await opening).close()
