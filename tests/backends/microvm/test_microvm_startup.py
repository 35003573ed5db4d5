import pytest

import hutch
from hutch._backends.microvm.vm import MicroVMLaunch
from hutch._launch.seccomp import filters
from hutch._wire import control_frames

pytestmark = pytest.mark.slow


def test_nothing_runs_if_the_filter_has_no_effect(vm, monkeypatch):
    vm_start = MicroVMLaunch._vm_start

    def with_an_empty_filter(launch):
        start = vm_start(launch)
        start["plan"]["filters"] = [filters.build(filters.THIS_MACHINE).hex()]
        return start

    monkeypatch.setattr(MicroVMLaunch, "_vm_start", with_an_empty_filter)
    with pytest.raises(hutch.BackendError, match="did not take effect: the seccomp filter"):
        hutch.run("", backend=vm)


def test_a_guest_of_another_version_is_explained(vm, monkeypatch):
    await_guest = MicroVMLaunch._await_guest

    def as_another_version(launch):  # only once the jail has started
        monkeypatch.setitem(control_frames.HELLO, "version", "0.0.1")
        return await_guest(launch)

    monkeypatch.setattr(MicroVMLaunch, "_await_guest", as_another_version)
    with pytest.raises(hutch.BackendError, match="the installation has changed since; restart"):
        hutch.run("", backend=vm)
