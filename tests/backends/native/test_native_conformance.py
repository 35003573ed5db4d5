"""The conformance checks on `native`: as this user, and as ordinary users if this one is root."""

import re

import pytest
from support_needs import is_required

import hutch.testing

pytestmark = pytest.mark.usefixtures("native")

# Elsewhere than in CI, Node or a compiler may be missing.
EXACT = is_required("native")
NEEDS_A_CGROUP = {"cpus_slows_a_hog"}


@pytest.mark.parametrize("check", hutch.testing.checks(), ids=str)
def test_native(check):
    try:
        check("native")
    except hutch.testing.Skipped as skip:
        expected = check.name in NEEDS_A_CGROUP and "cpus" not in hutch.run("").enforced
        if not expected and EXACT:
            pytest.fail(f"it must not be skipped: {skip}")
        raise


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("user", "skips"), [("ordinary_user", NEEDS_A_CGROUP), ("delegated_user", set())]
)
def test_native_as_another_user(user, skips, request):
    done = request.getfixturevalue(user).run("-m", "hutch.testing", "--backend", "native")
    assert done.returncode == 0, done.stderr + done.stdout
    passed = re.findall(r"^passed +(\w+)", done.stdout, re.MULTILINE)
    skipped = {check.name for check in hutch.testing.checks()} - set(passed)
    assert skipped == skips if EXACT else skipped >= skips
