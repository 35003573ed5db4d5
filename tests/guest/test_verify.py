"""Nothing runs if a restriction seems to be applied and is not.

The caller is put under a filter that makes one step report success without doing anything.
"""

import subprocess
import sys

import pytest

CALLER = """
import sys, hutch
from hutch._guest import libc
from hutch._linux import bpf, seccomp
backend, call, *option = sys.argv[1:]
rule = seccomp.PRETEND
if option:
    rule = bpf.if_equal(bpf.argument(0), getattr(libc, *option), rule, bpf.ALLOW)
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
libc.install_filter(seccomp.build(seccomp.THIS_MACHINE, {call: rule}))
try:
    print(hutch.run("", backend=backend).status)
except hutch.HutchError as error:
    print(error)
"""
STEPS = {
    "bounding-set": ("native prctl PR_CAPBSET_DROP", "dropping capabilities"),
    "dumpable": ("native prctl PR_SET_DUMPABLE", "a guest that is not dumpable"),
    "filter": ("native prctl PR_SET_SECCOMP", "the seccomp filter"),
    "read-only": ("native mount_setattr", "a read-only mount"),
    "ruleset": ("landlock landlock_restrict_self", "Landlock"),
    "listener": ("landlock seccomp", "the seccomp filter"),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_restriction_that_does_not_take_effect_is_a_setup_error(step, request):
    arguments, claim = STEPS[step]
    request.getfixturevalue(arguments.split()[0])
    said = subprocess.check_output([sys.executable, "-c", CALLER, *arguments.split()], text=True)
    assert f"did not take effect: {claim}" in said
