"""The conformance checks over `hutch.Remote`: a part by default, and all with `-m slow`."""

import pytest
from support_serve import NO_CEILING, TOKEN, serving

import hutch.testing

CHECKS = hutch.testing.checks()


@pytest.fixture(scope="module")
def server(native):
    with serving(*NO_CEILING, "--network", "host", "--workers", "8", token=TOKEN) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_remote(server, check):
    check(server.remote)
