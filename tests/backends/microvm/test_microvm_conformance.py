"""Every check boots a VM or several, so all but a few run only with `-m slow`."""

import pytest
from support_conformance import CHECKS, run_check

BY_DEFAULT = {"nothing_outlives_a_killed_caller"}


def cases():
    assert {check.name for check in CHECKS} >= BY_DEFAULT
    for check in CHECKS:
        yield pytest.param(check, marks=() if check.name in BY_DEFAULT else pytest.mark.slow)


@pytest.mark.parametrize("check", list(cases()), ids=str)
def test_conformance(vm, check):
    run_check(check, "microvm", vm)
