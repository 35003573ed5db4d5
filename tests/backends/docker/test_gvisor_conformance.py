"""The conformance checks on `gvisor`."""

import pytest
from support_conformance import CHECKS, run_check
from support_docker import backend


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_gvisor(gvisor, check):
    run_check(check, "gvisor", backend(runtime="runsc"))
