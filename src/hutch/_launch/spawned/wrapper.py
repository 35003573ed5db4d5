"""Shared by the backends that run an installed Linux sandboxing program."""

import os
import subprocess
from typing import TYPE_CHECKING

from hutch._host_folders.resolve import HostFolders
from hutch._launch.programs import library_path, runtimes
from hutch._launch.programs.environment import SYSTEM_PATH
from hutch._launch.programs.view import within
from hutch._launch.seccomp import filters
from hutch._model.errors import BackendUnavailableError
from hutch._model.operations import Spec
from hutch._model.policy import limits_of
from hutch._os import libc, real_paths
from hutch._runtime import resource_errors
from hutch._wire.confinement_plan import BASE_PLAN, Plan

if TYPE_CHECKING:
    from hutch._wire.root_plan import View

# Not the caller's PATH, which may lead into a project that an earlier sandbox could write to.
_SEARCH_PATH = ":".join([*SYSTEM_PATH, "/run/wrappers/bin", "/run/current-system/sw/bin"])
_PROBE_TIMEOUT = 60


def find(program: str, package: str) -> str:
    if path := runtimes.which(program, _SEARCH_PATH):
        return path
    raise BackendUnavailableError(f"{program} is not installed; run `sudo apt install {package}`")


def failure_of(argv: list[str], stdin: bytes) -> str | None:
    """Run a probe. If it fails, return the last line of its stderr."""
    try:
        with open(libc.memfd_create("probe"), "w+b") as file:  # as a real start passes files
            file.write(stdin)
            file.seek(0)
            done = subprocess.run(
                argv,
                stdin=file,
                capture_output=True,
                cwd="/",
                env={"PATH": _SEARCH_PATH} | library_path.own_env(),
                start_new_session=True,
                timeout=_PROBE_TIMEOUT,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        if isinstance(error, OSError) and error.errno in resource_errors.TRANSIENT_ERRNOS:
            raise resource_errors.cannot(f"start {argv[0]}", error) from error
        return str(error)
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return (last_line or f"exit code {done.returncode}") if done.returncode else None


def confinement_plan(
    spec: Spec, host: HostFolders, namespaces: tuple[str, ...], *, disk_on_host: bool
) -> Plan:
    """Finishes and verifies the wrapper's work. The guest must have left these `namespaces`."""
    namespaces += () if spec.policy.network == "host" else ("net",)
    program = filters.default_filter(
        watched_memory=True,  # whether it gets a cgroup is known only later
        host_writable=any(folder.writable for folder in host.shown),
        watched_disk=disk_on_host and bool(limits_of(spec.policy).disk),
    )
    return {
        **BASE_PLAN,
        "drop_capabilities": False,
        "filters": [program.hex()],
        "callers_namespaces": {kind: os.readlink(f"/proc/self/ns/{kind}") for kind in namespaces},
    }


def program_identities(view: "View", host: HostFolders) -> dict[str, list[int]]:
    """For the guest to verify. System paths are left out: no sandbox can have changed them."""
    replaced = [folder.inside for folder in host.shown]
    trees = [tree for tree in view["trees"] if tree["source"]["as_owner"]]
    paths = [tree["target"] for tree in trees if tree["target"] == tree["source"]["path"]]
    paths = [path for path in paths if path not in replaced and not within(path, host.hidden)]
    return {path: real_paths.identity(path) for path in paths}
