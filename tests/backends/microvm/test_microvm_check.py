"""What the check of `microvm` tries."""

import subprocess
import sys

import pytest

CALLER = """
import sys, hutch
from hutch._os import libc
from hutch._launch.seccomp import filters
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
libc.install_filter(filters.build(filters.THIS_MACHINE, {sys.argv[1]: filters.REFUSE}))
(info,) = (each for each in hutch.backends() if each.name == "microvm")
print(info.reason)
"""


@pytest.mark.parametrize(
    ("refused", "cause"), [("seccomp", "QEMU cannot make"), ("sethostname", "namespaces")]
)
def test_it_is_unavailable_where_qemu_or_its_jail_would_fail(vm, refused, cause):
    assert cause in subprocess.check_output([sys.executable, "-c", CALLER, refused], text=True)
