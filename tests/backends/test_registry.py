"""Which backend a sandbox gets."""

import logging
import os
import subprocess
import sys
import textwrap

import pytest

import hutch
from hutch._backends import registry
from hutch._backends.host.backend import Host

pytestmark = pytest.mark.usefixtures("native")


class Stub(Host):
    def __init__(self, *, down=False, gaps=(), isolation="container"):
        self.name, self.isolation = f"stub-{os.urandom(4).hex()}", isolation
        self.down, self.gaps, self.opened = down, gaps, 0

    async def check(self, spec):
        if self.down:
            raise hutch.BackendUnavailableError("it is down; start it")
        return dict.fromkeys(self.gaps, "it cannot")

    async def open(self, spec):
        self.opened += 1
        return await super().open(spec)


def test_auto_has_its_order_and_leaves_out_host():
    order = ["native", "bubblewrap", "landlock", "seatbelt", "docker", "gvisor", "firejail"]
    assert [backend.name for backend in registry.candidates("auto")] == order


def test_a_list_is_tried_in_order_and_each_reason_is_logged_once(caplog):
    down, weak = Stub(down=True), Stub(gaps=["memory"])
    with caplog.at_level(logging.INFO, "hutch"):
        for _ in range(2):
            assert (
                hutch.run("", backend=[down, weak, "host", "native"], memory="99m").backend
                == "host"
            )
    assert [line for line in caplog.messages if "passed over" in line] == [
        f"passed over the {down.name} backend: it is down; start it",
        f"passed over the {weak.name} backend: cannot provide memory=: it cannot",
    ]


def test_an_unknown_name_is_an_error_even_after_one_that_works():
    with pytest.raises(hutch.PolicyError, match="bubblewrap"):
        hutch.run("", backend=["native", "bublewrap"])


def test_isolation_is_a_floor_for_a_list():
    assert hutch.run("", backend=["host", "native"], isolation="process").backend == "native"


def test_a_floor_that_only_a_missing_backend_meets_gives_every_reason():
    with pytest.raises(hutch.BackendUnavailableError, match=r"(?s)'container'.*start it.*host "):
        hutch.run("", backend=[Stub(down=True), "host"], isolation="container")


def test_a_named_backend_never_falls_back():
    with pytest.raises(hutch.BackendUnavailableError, match="it is down"):
        hutch.run("", backend=Stub(down=True))


def test_a_refusal_names_a_backend_that_could():
    with pytest.raises(hutch.PolicyError, match=r"Use backend='native'$"):
        hutch.run("", backend="host", network=False)


def test_a_refusal_never_suggests_host(monkeypatch):
    async def only_host(name, spec):
        return name == "host"

    monkeypatch.setattr(registry, "_accepts", only_host)
    with pytest.raises(hutch.PolicyError, match=r"it cannot$"):
        hutch.run("", backend=Stub(gaps=["memory"]), memory="99m")


def test_code_that_loses_its_sandbox_is_not_run_again():
    first, second = Stub(), Stub()
    result = hutch.run("import os; os.kill(os.getppid(), 9)", backend=[first, second])
    assert (result.status, first.opened, second.opened) == ("sandbox_lost", 1, 0)


def without_user_namespaces(code):
    """Runs as an ordinary user, in a user namespace of its own where no more can be made."""
    block = """
import os, sys
from hutch._os import namespaces
namespaces.enter_user_namespace(0, (1000, 1000))
namespaces.write_setting("/proc/sys/user/max_user_namespaces", "0")
os.execv(sys.executable, [sys.executable, "-c", sys.argv[1]])
"""
    command = [sys.executable, "-c", block, textwrap.dedent(code)]
    return subprocess.check_output(command, text=True).split()


@pytest.mark.usefixtures("landlock")
def test_without_namespaces_auto_reaches_landlock_and_prestarts_it():
    seen = without_user_namespaces("""
        import hutch
        from hutch._backends import registry
        from hutch._launch.forked import helpers
        from hutch._model.operations import Spec
        registry.prestart(None, Spec(hutch.Policy()))
        print(*(type(key).__name__ for key in helpers._started_early.value))
        print(hutch.run("").backend)
    """)
    assert seen == ["LandlockTemplateKey", "landlock"]
