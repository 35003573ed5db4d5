"""Packages on a backend that wraps another."""

import pytest
from support_wrapping import Opaque, built_in

import hutch


@pytest.mark.usefixtures("native", "index")
def test_a_wrapper_that_knows_nothing_of_layers_still_gets_packages():
    with hutch.Sandbox(backend=Opaque(built_in("native"))) as box:
        box.install("beta==1.0")
        assert box.run("import beta").ok
