"""The conformance checks on `docker`, none of which may be skipped."""

import pytest
from support_docker import backend, passes

import hutch.testing


@pytest.mark.parametrize("check", hutch.testing.checks(), ids=str)
def test_docker(engine, check):
    assert passes(check, backend())
