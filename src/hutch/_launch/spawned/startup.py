"""What every backend with a spawned guest is unable to enforce, and opening a sandbox on one."""

from hutch._client.connection import GuestConnection
from hutch._launch.sandbox_key import open_files_hard_limit
from hutch._launch.spawned import cgroups
from hutch._launch.spawned.spawned_guest import SpawnedLaunch
from hutch._launch.watchdog_bypasses import known_bypasses
from hutch._model.operations import Spec
from hutch._model.policy import limits_of


def unsupported_features(spec: Spec, *, can_mount: bool = False) -> dict[str, str]:
    unsupported = {"image": "it runs the host's programs, not images"}
    unsupported["packages"] = "it cannot add a read-only folder to a sandbox that is running"
    has_cgroup, why_no_cpus = cgroups.probe_support()
    unsupported |= known_bypasses(spec, has_cgroup=has_cgroup, can_mount=can_mount)
    if why_no_cpus:
        unsupported["cpus"] = why_no_cpus
    if (limits_of(spec.policy).open_files or 0) > (hard_limit := open_files_hard_limit()):
        unsupported["open_files"] = (
            f"this process's own hard limit is {hard_limit}; raise `ulimit -Hn`"
        )
    return unsupported


async def open_sandbox(launch: SpawnedLaunch) -> GuestConnection:
    await launch.start()
    return GuestConnection(launch)
