"""Every conformance check that a backend skips. Any other skip fails, as does a needless entry."""

import os
import re
from pathlib import Path

import pytest
from support_needs import is_required

import hutch.testing

CHECKS = hutch.testing.checks()

NEEDS_A_CGROUP = {"cpus_slows_a_hog"}
NEEDS_THE_HOSTS_KERNEL = {"the_hosts_network_can_be_given"}
NEEDS_TO_LEAVE_ROOT = {"the_code_is_not_root_and_cannot_become_it"}
NEEDS_A_LOOPBACK = {"an_exposed_port_carries_bytes_both_ways_until_the_sandbox_closes"}
NEEDS_A_CONTAINER = {
    "the_code_can_serve_itself_on_localhost",
    "the_workspace_can_be_put_elsewhere",
    "a_spawned_server_answers_other_commands",
    "an_allowed_host_is_reached_and_another_is_refused_by_name",
    "a_program_that_ignores_the_proxy_reaches_nothing",
    "the_proxy_serves_a_pools_next_user",
}
NEEDS_A_HOST_FOLDER = {
    "a_read_folder_can_be_read_but_not_changed",
    "new_files_in_a_write_folder_belong_to_the_caller",
    "nothing_outlives_a_killed_caller",
}
NEEDS_ISOLATION = NEEDS_A_HOST_FOLDER | {
    "a_run_sees_nothing_of_the_one_before",
    "host_files_can_be_neither_read_nor_changed",
    "the_system_and_the_interpreter_are_read_only",
    "the_hosts_listeners_are_out_of_reach",
    "the_callers_environment_is_out_of_sight",
    "host_processes_cannot_be_signalled",
    "sandboxes_do_not_see_each_other",
    "under_the_root_reaches_no_more_than_the_code_could",
}

SKIPS = {
    "native": set(),
    "bubblewrap": set(),
    "docker": set(),
    "gvisor": NEEDS_THE_HOSTS_KERNEL,
    "microvm": NEEDS_THE_HOSTS_KERNEL,
    "remote": NEEDS_A_HOST_FOLDER,
    "landlock": NEEDS_A_CONTAINER | NEEDS_A_LOOPBACK,
    "firejail": NEEDS_A_CONTAINER | (NEEDS_TO_LEAVE_ROOT if os.geteuid() == 0 else set()),
    "host": NEEDS_A_CONTAINER | NEEDS_A_LOOPBACK | NEEDS_ISOLATION | NEEDS_TO_LEAVE_ROOT,
    "wasm": set(Path(__file__).with_name("wasm_skips.txt").read_text().split()),
}
assert set().union(*SKIPS.values()) <= {check.name for check in CHECKS}


def run_check(check, name, backend=None):
    """`name` is a key of SKIPS, and the backend too unless that is given."""
    backend = backend or name
    try:
        check(backend)
    except hutch.testing.Skipped as skip:
        if check.name not in SKIPS[name] and not _machine_is_the_cause(check, name, backend, skip):
            pytest.fail(f"it must not be skipped: {skip}")
        raise
    assert check.name not in SKIPS[name], "it passes, so take it off the list"


def _machine_is_the_cause(check, name, backend, skip):
    if check.name in NEEDS_A_CGROUP and name not in ("docker", "gvisor", "microvm"):
        return "cpus" not in hutch.run("", backend=backend).enforced
    # CI has Node, git and the compilers.
    return not is_required("native" if name == "remote" else name) and "the sandbox has no" in str(
        skip
    )


def assert_skipped_only(expected, name, done):
    """For a finished `python -m hutch.testing`."""
    assert done.returncode == 0, done.stderr + done.stdout
    passed = re.findall(r"^passed +(\w+)", done.stdout, re.MULTILINE)
    skipped = {check.name for check in CHECKS} - set(passed)
    assert skipped == expected if is_required(name) else skipped >= expected
