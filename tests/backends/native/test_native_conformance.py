"""The conformance checks on `native`."""

import pytest
from support_conformance import CHECKS, run_check

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_native(check):
    run_check(check, "native")
