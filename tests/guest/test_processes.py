import os
import subprocess
from pathlib import Path

import pytest

from hutch._guest import processes


def test_a_process_cannot_forge_its_figures_through_its_name():
    status = b"Name:\t\rVmRSS: -99999\nVmRSS:\t      12 kB\n"
    assert processes.kilobytes(status, b"VmRSS:") == 12 * 1024


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")
def test_a_process_that_has_ended_since_it_was_seen_holds_no_memory():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        os.write(child.stdin.fileno(), b"x")
        child.stdout.read(1)
        seen = processes.find(child.pid)
        assert seen.resident and seen.memory()
        child.kill()
        processes.await_end(child.pid)
        assert seen.memory() == 0
    assert seen.memory() == 0


def test_parents_are_killed_before_their_children(monkeypatch):
    killed, parents_first = [], [7, 8, 2]
    monkeypatch.setattr(processes, "send_signal", killed.append)
    processes.kill_all(lambda: parents_first)
    assert killed == parents_first
