"""Every check boots a VM or several, so all but a few run only with `-m slow`."""

import pytest

import hutch.testing

BY_DEFAULT = {"nothing_outlives_a_killed_caller"}
SKIPS = {"the_hosts_network_can_be_given"}


def cases():
    checks = hutch.testing.checks()
    assert {check.name for check in checks} >= BY_DEFAULT | SKIPS
    for check in checks:
        yield pytest.param(check, marks=() if check.name in BY_DEFAULT else pytest.mark.slow)


@pytest.mark.parametrize("check", list(cases()), ids=str)
def test_conformance(vm, check):
    try:
        check(vm)
    except hutch.testing.Skipped as skip:
        assert check.name in SKIPS or "the sandbox has no" in str(skip)
        raise
    assert check.name not in SKIPS
