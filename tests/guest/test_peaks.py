"""A poll reads several files of /proc, and the code runs on between them."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from hutch._guest.server.child import exit_report
from hutch._guest.server.limits import memory, socket_buffers
from hutch._os import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

LIMIT = 64 * 2**20
IN_TWO_HALVES = """
first = b"x" * (40 << 20)
input("?")
second = b"x" * (40 << 20)
del first, second
input("?")
"""


@pytest.fixture
def peaks(monkeypatch):
    monkeypatch.setattr(
        memory.PeakDetector, "_uncounted", lambda _: 0
    )  # this process is no template
    return memory.PeakDetector()


@pytest.fixture
def halfway():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", IN_TWO_HALVES], **pipes) as child:
        child.stdout.read(1)
        yield child
        child.kill()


def test_a_peak_that_is_freed_during_a_poll_is_found(peaks, halfway):
    seen = processes.find(halfway.pid)
    assert 0 < seen.peak() < LIMIT
    halfway.stdin.write(b"\n")
    halfway.stdout.read(1)
    assert peaks.find_over(LIMIT, [seen], seen.memory(), halfway.pid) == [seen]


def test_the_peak_of_a_process_that_exits_during_a_poll_is_found_at_its_end(peaks, halfway):
    seen = processes.find(halfway.pid)
    halfway.stdin.write(b"\n\n")
    processes.await_end(halfway.pid)
    assert peaks.find_over(LIMIT, [seen], seen.memory(), halfway.pid) == []
    ended = exit_report(*os.wait4(halfway.pid, 0)[1:])
    assert peaks.ended_over(LIMIT, ended["peak_memory"], ended["faults"])


def test_huge_pages_that_are_taken_during_a_poll_count_for_a_later_peak(peaks, monkeypatch):
    peaks.begin_poll(memory.huge_faults())
    now = peaks._huge_faults + 2 * LIMIT // memory._HUGE_PAGE
    monkeypatch.setattr(memory, "huge_faults", lambda: now)
    assert peaks.find_over(LIMIT, [], 0, None) == []
    assert peaks.ended_over(LIMIT, 2 * LIMIT, 0)


def test_sockets_that_are_replaced_during_a_poll_are_not_taken_for_full():
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(end) for _ in range(50) for end in socket.socketpair()]
        seen = processes.find(os.getpid())
        [before] = memory.NonResidentMemory().measure([seen], [seen], 0)
        with socket.socket(socket.AF_UNIX) as other:
            for end in ends:
                os.dup2(other.fileno(), end.fileno())
        [after] = memory.NonResidentMemory().measure([seen], [seen], 0)
    assert before - after > 99 * socket_buffers.DEFAULT_SIZE


@pytest.mark.parametrize(("huge", "is_over"), [(20 * 2**20, False), (80 * 2**20, True)])
def test_huge_pages_on_the_machine_count_if_they_explain_a_peak(peaks, monkeypatch, huge, is_over):
    now = peaks._huge_faults + huge // memory._HUGE_PAGE
    monkeypatch.setattr(memory, "huge_faults", lambda: now)
    assert peaks.ended_over(LIMIT, 128 * 2**20, 50 * 2**20 // memory._PAGE) == is_over
