"""Nothing runs if a restriction seems to be applied and is not.

The caller is put under a filter that makes one step report success without doing anything.
"""

import os
import subprocess
import sys

import pytest
from support_needs import require_backend

CALLER = """
import sys, hutch
from hutch._launch.seccomp import bpf, filters
from hutch._os import libc
backend, call, *option = sys.argv[1:]
rule = filters.FAKE_SUCCESS
if option:
    rule = bpf.if_equal(bpf.argument(0), getattr(libc, *option), rule, bpf.ALLOW)
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
libc.install_filter(filters.build(filters.THIS_MACHINE, {call: rule}))
try:
    print(hutch.run("", backend=backend).status)
except hutch.HutchError as error:
    print(error)
"""
DUMPABLE = "a guest that is not dumpable"
STEPS = {
    "native-bounding-set": ("prctl PR_CAPBSET_DROP", "dropping capabilities"),
    "native-dumpable": ("prctl PR_SET_DUMPABLE", DUMPABLE),
    "native-filter": ("prctl PR_SET_SECCOMP", "the seccomp filter"),
    "native-read-only": ("mount_setattr", "a read-only mount"),
    "landlock-bounding-set": ("prctl PR_CAPBSET_DROP", "dropping capabilities"),
    "landlock-dumpable": ("prctl PR_SET_DUMPABLE", DUMPABLE),
    "landlock-ruleset": ("landlock_restrict_self", "Landlock"),
    "landlock-listener": ("seccomp", "the seccomp filter"),
    "bubblewrap-dumpable": ("prctl PR_SET_DUMPABLE", DUMPABLE),
    "bubblewrap-filter": ("prctl PR_SET_SECCOMP", "the seccomp filter"),
    "firejail-dumpable": ("prctl PR_SET_DUMPABLE", DUMPABLE),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_restriction_that_does_not_take_effect_is_a_setup_error(step):
    call, restriction = STEPS[step]
    require_backend(backend := step.partition("-")[0])
    if backend == "firejail" and os.geteuid() != 0:
        pytest.skip("a set-uid program gains nothing under no_new_privs")
    said = subprocess.check_output(
        [sys.executable, "-c", CALLER, backend, *call.split()], text=True
    )
    assert f"did not take effect: {restriction}" in said
