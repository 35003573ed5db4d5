import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import hutch
from hutch._launch.cgroups.cgroup_tree import CgroupTree
from hutch._launch.cgroups.membership import NoCgroupError
from hutch.testing._expect import eventually


def test_its_results_claim_limits_and_no_isolation():
    enforced = hutch.run("", backend="host").enforced
    assert enforced >= {"timeout", "memory", "processes", "disk", "env"}
    assert not enforced & {"filesystem", "network", "security"}


@pytest.mark.parametrize(
    "option",
    [
        {"network": False},
        {"network": ["example.test"]},
        {"read": ["/usr"]},
        {"write": ["/tmp"]},
        {"read": ["/usr"], "hide": ["src"]},
        {"security": hutch.Security()},
        {"isolation": "process"},
    ],
    ids=str,
)
def test_asking_for_isolation_is_refused(option):
    with pytest.raises(hutch.PolicyError, match=r"^host "):
        hutch.run("", backend="host", **option)


def test_the_environment_is_clean(monkeypatch):
    monkeypatch.setenv("CALLERS_SECRET", "1")
    for warm in (True, False):
        seen = hutch.run("import os; print(*os.environ)", backend="host", warm=warm).stdout.split()
        assert "HOME" in seen
        assert "CALLERS_SECRET" not in seen


@pytest.mark.parametrize("signal", [None, "KILL", "STOP"])
def test_nothing_is_left_even_if_the_guest_is_brought_down(signal, monkeypatch):
    hutch.run("", backend="host")  # its probe is cached, so do that before cgroups are taken away
    monkeypatch.setattr(CgroupTree, "acquire", Mock(side_effect=NoCgroupError))
    with hutch.Sandbox(backend="host") as box:
        started = box.exec(
            "setsid sleep 60 >/dev/null 2>&1 & echo $! $(cut -d\\  -f4 /proc/$PPID/stat)"
        )
        sleeper, guest = started.stdout.split()
        folder = Path(box.workdir).parent
        assert b"hutch._guest.entry.spawned" in Path(f"/proc/{guest}/cmdline").read_bytes()
        if signal:
            os.kill(int(guest), {"KILL": 9, "STOP": 19}[signal])
    eventually(lambda: not folder.exists(), "its folder is left")
    assert not os.path.exists(f"/proc/{sleeper}")


def test_nothing_outlives_a_killed_caller():
    code = """
import hutch, os
box = hutch.Sandbox(backend="host")
print(box.exec("setsid sleep 60 >/dev/null 2>&1 & echo $!").stdout, box.workdir, flush=True)
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    sleeper, workdir = done.stdout.split()
    eventually(lambda: not os.path.exists(f"/proc/{sleeper}"), "the code runs on")
    hutch.run("", backend="host")
    eventually(lambda: not os.path.exists(workdir), "the next start left its folder")


def test_it_is_unavailable_without_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(hutch.BackendUnavailableError, match="needs fork"):
        hutch.run("", backend="host")
