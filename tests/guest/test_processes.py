import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hutch._guest import processes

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


@contextlib.contextmanager
def running(code):
    """The processes of a program that holds 32 MiB, once it has done `code`."""
    script = f"import mmap, os, subprocess\nheld = b'x' * {HELD}\n{code}\ninput('?')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.read(1)
        yield [processes.find(pid) for pid in (child.pid, *processes.children(child.pid))]


@needs_proc
@pytest.mark.parametrize(
    "code",
    [
        "",
        "other = subprocess.Popen('cat')",
        "os.fork() or os._exit(len(os.read(0, 1)))",
        "os.fork() or os._exit(0); os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)",
        "fd = os.memfd_create(''); os.write(fd, held); del held\n"
        "views = [mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE) for _ in range(3)]",
    ],
    ids=["alone", "another program", "a fork", "an ended fork", "mapped three times"],
)
def test_each_page_counts_once(code):
    with running(code) as tree:
        assert HELD <= sum(processes.memory_of_each(tree)) < 1.4 * HELD


@needs_proc
def test_the_pages_of_a_program_without_forks_are_not_walked(monkeypatch):
    paths, read = [], processes.read
    monkeypatch.setattr(processes, "read", lambda path: paths.append(Path(path).name) or read(path))
    with running("") as tree:
        paths.clear()
        processes.memory_of_each(tree)
    assert paths == ["status"]
