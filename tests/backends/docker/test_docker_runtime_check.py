"""A runtime that the engine accepts by name and cannot start."""

import pytest
from support_docker import backend

import hutch

pytestmark = pytest.mark.usefixtures("engine")


def test_a_list_passes_over_it():
    broken = backend(runtime="io.containerd.absent.v2")
    assert hutch.run("", backend=[broken, "host"]).check().backend == "host"
    with pytest.raises(hutch.BackendUnavailableError, match="does not start a container"):
        hutch.run("", backend=[broken, "host"], isolation="container")


def test_a_list_stays_with_a_runtime_that_works():
    assert hutch.run("", backend=[backend(runtime="runc"), "host"]).check().backend == "docker"
