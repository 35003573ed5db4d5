"""The conformance checks on the backends that spawn their guest.

What the guest does alike on all three is checked on `bubblewrap` alone, unless
HUTCH_TEST_EVERY_CHECK is set.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support_conformance import CHECKS, run_check
from support_wrappers import require

from hutch._guest.confine import mounts
from hutch._os import namespaces
from hutch.testing._framework import REGISTERED

OF_THE_LAUNCHER = {
    check.name
    for module in ("_containment", "_limits", "_programs")
    for check in REGISTERED[f"hutch.testing.{module}"]
}
assert OF_THE_LAUNCHER


def cases():
    for backend in ("bubblewrap", "firejail", "host"):
        every = backend == "bubblewrap" or os.environ.get("HUTCH_TEST_EVERY_CHECK")
        for check in CHECKS:
            if every or check.name in OF_THE_LAUNCHER:
                yield backend, check


@pytest.mark.parametrize(("backend", "check"), list(cases()), ids=str)
def test_conformance(backend, check):
    run_check(check, require(backend))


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
