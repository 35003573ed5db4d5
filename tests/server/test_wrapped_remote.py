"""A backend that wraps `hutch.Remote` keeps its leases, and is never bypassed."""

import pytest
from support_serve import TOKEN, serving
from support_wrapping import Opaque

import hutch


@pytest.mark.usefixtures("native")
def test_a_detached_sandbox_is_opened_and_found_again_through_the_wrapper():
    with serving(token=TOKEN) as server:
        first, second = Opaque(server.remote), Opaque(server.remote)
        box = hutch.Sandbox(backend=first, id="kept", detach=True, isolation="container")
        box.exec(["touch", "made"]).check()
        with hutch.Sandbox.connect("kept", backend=second) as found:
            assert found.exec(["ls"]).stdout == "made\n"
        box.close()
    assert (first.commands, second.commands) == ([("touch", "made")], [("ls",)])
