"""The conformance checks on `native` as ordinary users, with and without a cgroup. Needs root."""

import pytest
from support_conformance import NEEDS_A_CGROUP, assert_skipped_only


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("user", "skips"), [("ordinary_user", NEEDS_A_CGROUP), ("delegated_user", set())]
)
def test_native_as_another_user(user, skips, request):
    done = request.getfixturevalue(user).run("-m", "hutch.testing", "--backend", "native")
    assert_skipped_only(skips, "native", done)
