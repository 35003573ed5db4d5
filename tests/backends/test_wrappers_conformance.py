"""The conformance checks on the backends that spawn their guest.

What the guest does alike on all three is checked on `bubblewrap` alone, unless
HUTCH_TEST_EVERY_CHECK is set.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support_needs import is_required
from support_wrappers import require

import hutch.testing
from hutch._guest.confine import mounts
from hutch._os import namespaces
from hutch.testing._framework import REGISTERED

CHECKS = hutch.testing.checks()  # which fills REGISTERED
OF_THE_LAUNCHER = {
    check.name
    for module in ("_containment", "_limits", "_programs")
    for check in REGISTERED[f"hutch.testing.{module}"]
}
assert OF_THE_LAUNCHER
NEEDS_A_CGROUP = {"cpus_slows_a_hog"}
NEEDS_TO_LEAVE_ROOT = {"the_code_is_not_root_and_cannot_become_it"}
NEEDS_A_CONTAINER = {
    "the_code_can_serve_itself_on_localhost",
    "the_workspace_can_be_put_elsewhere",
    "a_spawned_server_answers_other_commands",
    "an_allowed_host_is_reached_and_another_is_refused_by_name",
    "a_program_that_ignores_the_proxy_reaches_nothing",
    "the_proxy_serves_a_pools_next_user",
}
NEEDS_ISOLATION = {
    "an_exposed_port_carries_bytes_both_ways_until_the_sandbox_closes",
    "a_run_sees_nothing_of_the_one_before",
    "host_files_can_be_neither_read_nor_changed",
    "the_system_and_the_interpreter_are_read_only",
    "a_read_folder_can_be_read_but_not_changed",
    "new_files_in_a_write_folder_belong_to_the_caller",
    "the_hosts_listeners_are_out_of_reach",
    "the_callers_environment_is_out_of_sight",
    "host_processes_cannot_be_signalled",
    "sandboxes_do_not_see_each_other",
    "nothing_outlives_a_killed_caller",
    "under_the_root_reaches_no_more_than_the_code_could",
}
SKIPS = {
    "bubblewrap": set(),
    "firejail": NEEDS_A_CONTAINER | (NEEDS_TO_LEAVE_ROOT if os.geteuid() == 0 else set()),
    "host": NEEDS_A_CONTAINER | NEEDS_ISOLATION | NEEDS_TO_LEAVE_ROOT,
}


def cases():
    for backend in SKIPS:
        every = backend == "bubblewrap" or os.environ.get("HUTCH_TEST_EVERY_CHECK")
        for check in CHECKS:
            if every or check.name in OF_THE_LAUNCHER:
                yield backend, check


def expected_skips(backend):
    has_cgroup = "cpus" in hutch.run("", backend=backend).enforced
    return SKIPS[backend] | (set() if has_cgroup else NEEDS_A_CGROUP)


@pytest.mark.parametrize(("backend", "check"), list(cases()), ids=str)
def test_conformance(backend, check):
    try:
        check(require(backend))
    except hutch.testing.Skipped as skip:
        if is_required(backend) and check.name not in expected_skips(backend):
            pytest.fail(f"it must not be skipped: {skip}")
        raise
    assert check.name not in SKIPS[backend]


def run_with_an_account(user, folder, arguments):
    """firejail wants one. It exists only in a mount namespace that ends with this thread."""
    account = f"hutch-test:x:{user.uid}:{user.uid}::{user.home}:/bin/sh\n"
    (folder / "passwd").write_text(Path("/etc/passwd").read_text() + account)
    namespaces.unshare(namespaces.MOUNT)
    mounts.stop_propagation()
    mounts.bind(bytes(folder / "passwd"), b"/etc/passwd")
    return user.run(*arguments)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", ["bubblewrap", "firejail"])
def test_containment_and_limits_as_an_ordinary_user(backend, ordinary_user, tmp_path):
    parts = ["out_of_reach", "host_files", "not_root", "folder", "killed_caller", "fork_bomb"]
    chosen = [option for part in [*parts, "memory_hog"] for option in ("-k", part)]
    arguments = ["-m", "hutch.testing", "--backend", require(backend), *chosen]
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(run_with_an_account, ordinary_user, tmp_path, arguments).result()
    assert done.returncode == 0, done.stderr + done.stdout
    assert ", 0 skipped" in done.stdout
