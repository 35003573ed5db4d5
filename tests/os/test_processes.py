import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hutch._os import processes

HELD = 32 * 2**20

needs_proc = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")


def test_a_process_cannot_forge_its_figures_through_its_name():
    status = b"Name:\t\rVmRSS: -99999\nVmRSS:\t      12 kB\n"
    assert processes.kilobytes(status, b"VmRSS:") == 12 * 1024


@needs_proc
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


PRELUDE = f"""
import ctypes, mmap, os, subprocess, threading, time
held = b"x" * {HELD}

def wait():
    os.read(0, 1)
    os._exit(0)

def end_first_thread(then):
    def after_it():
        while "zombie" not in open("/proc/self/status").read():
            time.sleep(0.01)
        then()
        wait()

    threading.Thread(target=after_it).start()
    ctypes.CDLL(None).pthread_exit(None)

def ready():
    os.write(1, b"?")
"""
FORK = "os.fork() or wait()"
ENDED_FORK = "os.fork() or os._exit(0); os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)"


@contextlib.contextmanager
def running(code):
    """The processes of a program that holds 32 MiB, once it has done `code`."""
    command = [sys.executable, "-c", f"{PRELUDE}\n{code}\nready(); wait()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.read(1)
        yield [processes.find(pid) for pid in (child.pid, *processes.children(child.pid))]


@needs_proc
@pytest.mark.parametrize(
    "code",
    [
        "",
        "other = subprocess.Popen('cat')",
        FORK,
        "wait() if os.fork() else end_first_thread(ready)",
        f"{FORK}; end_first_thread(ready)",
        "fd = os.memfd_create(''); os.write(fd, held); del held\n"
        "views = [mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE) for _ in range(3)]",
    ],
    ids=["alone", "program", "fork", "leaderless fork", "leaderless parent", "mapped thrice"],
)
def test_each_page_counts_once(code):
    with running(code) as tree:
        assert HELD <= sum(processes.memory_of_each(tree)) < 1.4 * HELD


@needs_proc
@pytest.mark.parametrize("code", ["", ENDED_FORK], ids=["alone", "ended fork"])
def test_the_pages_of_a_program_without_forks_are_not_walked(monkeypatch, code):
    paths, read = [], processes.read
    monkeypatch.setattr(processes, "read", lambda path: paths.append(path) or read(path))
    with running(code) as plain, running(FORK) as forked:
        processes.memory_of_each(plain + forked)
    assert f"/proc/{forked[0].pid}/smaps_rollup" in paths
    assert f"/proc/{plain[0].pid}/smaps_rollup" not in paths
