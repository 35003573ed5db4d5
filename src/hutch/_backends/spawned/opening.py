"""What every backend with a spawned guest is unable to enforce, and opening a sandbox on one."""

from hutch._backends.guest.connection import GuestConnection
from hutch._backends.spawned import cgroups
from hutch._backends.spawned.launch import SpawnedLaunch
from hutch._backends.warm.shape import most_open_files
from hutch._backends.watchdog_gaps import watchdog_gaps
from hutch._model.operations import Spec


def common_gaps(spec: Spec, *, can_mount: bool = False) -> dict[str, str]:
    unsupported = {"image": "it runs the host's programs, not images"}
    unsupported["packages"] = "it cannot add a read-only folder to a sandbox that is running"
    has_cgroup, why_no_cpus = cgroups.what_is_possible()
    unsupported |= watchdog_gaps(spec, has_cgroup=has_cgroup, can_mount=can_mount)
    if why_no_cpus:
        unsupported["cpus"] = why_no_cpus
    if (spec.policy._limits.open_files or 0) > (hard_limit := most_open_files()):
        unsupported["open_files"] = (
            f"this process's own hard limit is {hard_limit}; raise `ulimit -Hn`"
        )
    return unsupported


async def open_sandbox(launch: SpawnedLaunch) -> GuestConnection:
    await launch.start()
    return GuestConnection(launch)
