"""The guest's code for macOS, as far as Linux can run it."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as BsdInfo

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it stands in for macOS")

HERE = Path(__file__).parent
GUEST, KEEPER, MAIN, CALLERS_SESSION = 10, 11, 12, 5


@pytest.mark.parametrize(
    "part",
    [
        "a_timeout_ends_detached_children",
        "a_memory_hog_is_ended",
        "a_folder_goes_up_and_down",
        "paths_and_links_cannot_leave",
    ],
)
def test_conformance_checks_pass_without_linuxs_calls(part):
    command = [sys.executable, str(HERE / "pretend_mac.py"), part]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line for line in lines if line.startswith("FAILED")] == []
    assert any(line.startswith("passed") for line in lines)


class Machine:
    """A table of processes in place of macOS's. Nothing real is looked at or signalled."""

    def __init__(self):
        self.table, self.signallable, self.serial = {}, set(), 0
        self.start(GUEST, 2, CALLERS_SESSION)
        self.start(KEEPER, GUEST, CALLERS_SESSION)
        self.start(MAIN, KEEPER, MAIN)

    def start(self, pid, parent, session):
        self.serial += 1
        parent_serial = self.table[parent].serial if parent in self.table else 0
        self.table[pid] = BsdInfo(
            pid=pid, parent=parent, session=session, serial=self.serial, parent_serial=parent_serial
        )

    def end(self, pid):
        del self.table[pid]
        for each in self.table.values():
            each.parent = 1 if each.parent == pid else each.parent

    def all_pids(self):
        return list(self.table)

    def bsd_info(self, pid):
        return BsdInfo(**vars(self.table[pid]))

    def is_sandboxed(self, pid):
        return False


@pytest.fixture
def machine():
    return Machine()


@pytest.fixture
def watch(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "hutch._os.libproc", machine)
    from hutch._os import darwin

    monkeypatch.setattr(darwin, "libproc", machine)
    monkeypatch.setattr(darwin, "_can_signal", machine.signallable.__contains__)
    monkeypatch.setattr(darwin, "monotonic", lambda: 0)

    def start(fenced):
        family = darwin.ProcessTree(machine.bsd_info(GUEST), fenced)
        family.members()
        family.mark_started(machine.table[KEEPER].serial)
        return lambda: {pid: each.parent for pid, each in family.members().items()}

    return start


def test_orphans_stay_with_their_subreaper_until_it_ends(machine, watch):
    parents = watch(fenced=False)
    machine.start(20, MAIN, session=20)  # known by its parent
    machine.start(21, MAIN, MAIN)
    machine.start(22, 21, MAIN)  # known by its session
    machine.end(21)
    machine.end(MAIN)
    assert parents() == {KEEPER: GUEST, 20: KEEPER, 22: KEEPER}
    machine.end(KEEPER)
    assert parents() == {20: GUEST, 22: GUEST}


@pytest.mark.parametrize("fenced", [False, True])
def test_a_daemon_that_was_never_seen_is_found_only_within_a_profile(machine, watch, fenced):
    parents = watch(fenced)
    machine.start(19, GUEST, CALLERS_SESSION)  # a subreaper on standby
    machine.start(20, MAIN, session=20)
    machine.start(21, 20, session=20)
    machine.end(20)
    machine.signallable.add(21)
    assert parents().get(21) == (KEEPER if fenced else None)


@pytest.mark.parametrize("fenced", [False, True])
def test_the_users_other_programs_are_never_taken_for_the_sandboxes(machine, watch, fenced):
    parents = watch(fenced)
    machine.start(30, 2, CALLERS_SESSION)
    machine.end(MAIN)
    parents()
    machine.start(MAIN, 1, session=MAIN)  # a stranger with an id that has come round again
    assert parents() == {KEEPER: GUEST}
