"""The conformance checks on `native`: as this user, and as ordinary users if this one is root."""

import pytest
from support_conformance import CHECKS, NEEDS_A_CGROUP, assert_skipped_only, run_check

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_native(check):
    run_check(check, "native")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("user", "skips"), [("ordinary_user", NEEDS_A_CGROUP), ("delegated_user", set())]
)
def test_native_as_another_user(user, skips, request):
    done = request.getfixturevalue(user).run("-m", "hutch.testing", "--backend", "native")
    assert_skipped_only(skips, "native", done)
