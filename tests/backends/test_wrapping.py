"""A backend that wraps another loses none of its features."""

import inspect
import re
import socket
from importlib.metadata import entry_points
from typing import Protocol

import pytest
from support_conformance import CHECKS, run_check
from support_wrapping import PAGE, Opaque, built_in

import hutch
from hutch._backends import registry
from hutch._model import optional_protocols

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_conformance(check):
    run_check(check, "native", Opaque(built_in("native")))


def test_the_wrapper_sees_every_command():
    backend = Opaque(built_in("native"))
    with hutch.Sandbox(backend=backend) as box:
        assert box.exec(["echo", "x"]).backend == "audited-native"
    assert backend.commands == [("echo", "x")]


def test_a_broken_python_is_still_told_from_the_codes_failure(tmp_path):
    (python := tmp_path / "bin/python").parent.mkdir()
    python.write_text("#!/bin/sh\nexit 3\n")
    python.chmod(0o755)
    with pytest.raises(hutch.PolicyError, match="did not run as Python 3"):
        hutch.run("", backend=Opaque(built_in("native")), python=str(python))


def test_every_built_in_backend_has_an_entry_point():
    declared = {each.name: each.value for each in entry_points(group="hutch.backends")}
    assert declared == registry._BUILT_IN


def test_the_manual_lists_each_optional_protocol_with_its_members():
    rows = re.findall(r"^\| (?:Backend|Connection|Process) \| (.*?) \|", PAGE, re.M)
    listed = {tuple(re.findall(r"`(?:async )?(\w+)[^`]*`", row)) for row in rows}
    assert listed == {
        tuple(optional_protocols._members(each))
        for _, each in inspect.getmembers(optional_protocols, inspect.isclass)
        if Protocol in each.__bases__
    }


def test_a_setting_with_the_name_of_an_optional_method_is_not_taken_for_it():
    backend = Opaque(built_in("native"))
    backend.concurrency = 8
    assert [each.result.stdout for each in hutch.run_many(["print(1)"], backend=backend)] == ["1\n"]


def test_a_subclass_of_a_public_backend_may_set_its_own_attributes():
    class Team(hutch.Docker):
        def __init__(self):
            self.team = "a"
            super().__init__(runtime="runsc")

    assert Team().__wrapped__.name == "gvisor"
    assert hutch.Docker(**vars(hutch.Docker(pull="never"))) == hutch.Docker(pull="never")


def test_remote_dials_the_url_that_it_has_now():
    with socket.socket() as first, socket.socket() as second:  # bound, but not listening
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        remote = hutch.Remote(f"http://127.0.0.1:{first.getsockname()[1]}")
        remote.url = f"http://127.0.0.1:{second.getsockname()[1]}"
        with pytest.raises(hutch.BackendUnavailableError, match=remote.url):
            hutch.run("", backend=remote)
