"""The conformance checks on `docker` and `gvisor`, with exactly these skipped."""

import pytest
from support_docker import backend

import hutch.testing

SKIPPED_ON_DOCKER = set()
SKIPPED_ON_GVISOR = SKIPPED_ON_DOCKER | {"the_hosts_network_can_be_given"}


def passes(check, chosen):
    try:
        check(chosen)
    except hutch.testing.Skipped:
        return False
    return True


@pytest.mark.parametrize("check", hutch.testing.checks(), ids=str)
def test_docker(engine, check):
    assert passes(check, backend()) == (check.name not in SKIPPED_ON_DOCKER)


@pytest.mark.parametrize("check", hutch.testing.checks(), ids=str)
def test_gvisor(gvisor, check):
    assert passes(check, backend(runtime="runsc")) == (check.name not in SKIPPED_ON_GVISOR)
