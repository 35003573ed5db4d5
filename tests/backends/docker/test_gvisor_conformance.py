"""The conformance checks on `gvisor`, with exactly these skipped."""

import pytest
from support_docker import backend, passes

import hutch.testing

SKIPPED = {"the_hosts_network_can_be_given"}  # it has a network stack of its own


@pytest.mark.parametrize("check", hutch.testing.checks(), ids=str)
def test_gvisor(gvisor, check):
    assert passes(check, backend(runtime="runsc")) == (check.name not in SKIPPED)
