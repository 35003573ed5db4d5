"""The conformance checks on `docker`."""

import pytest
from support_conformance import CHECKS, run_check
from support_docker import backend


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_docker(engine, check):
    run_check(check, "docker", backend())
