"""What every backend with a spawned guest is unable to enforce, and opening a sandbox on one."""

from hutch._client.connection import GuestConnection
from hutch._launch.sandbox_key import unsupported_open_files
from hutch._launch.spawned import cgroups
from hutch._launch.spawned.spawned_guest import SpawnedLaunch
from hutch._launch.watchdog_bypasses import known_bypasses
from hutch._model.operations import Spec


def unsupported_features(spec: Spec, *, can_mount: bool = False) -> dict[str, str]:
    unsupported = {"image": "it runs the host's programs, not images"}
    unsupported["packages"] = "it cannot add a read-only folder to a sandbox that is running"
    has_cgroup, why_no_cpus = cgroups.probe_support()
    unsupported |= known_bypasses(spec, has_cgroup=has_cgroup, can_mount=can_mount)
    if why_no_cpus:
        unsupported["cpus"] = why_no_cpus
    return unsupported | unsupported_open_files(spec)


async def open_sandbox(launch: SpawnedLaunch) -> GuestConnection:
    await launch.start()
    return GuestConnection(launch)
