"""The guest shares a container's memory limit with the code, and is the last to be killed there."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support_docker import docker, eventually, inspect, opened
from support_processes import stopped

import hutch
from hutch._launch.seccomp.syscall_numbers import numbers
from hutch._os import processes

pytestmark = pytest.mark.usefixtures("engine")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can signal the guest")

UFFDIO_API, UFFDIO_REGISTER = 0xC018AA3F, 0xC020AA00

HOGS = 5
HOG_ON_A_SIGNAL = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
open(f"ready-{os.getpid()}", "w")
signal.sigwait([signal.SIGUSR1])
hog = b"x" * (200 << 20)
"""


@contextlib.contextmanager
def being_read(pid):
    """A read of the process's entries in /proc stalls, so its memory outlasts it."""
    faults = ctypes.CDLL(None).syscall(numbers(platform.machine())["userfaultfd"], os.O_CLOEXEC)
    if faults < 0:
        pytest.skip("needs userfaultfd")
    buffer = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    fcntl.ioctl(faults, UFFDIO_API, struct.pack("3Q", 0xAA, 0, 0))
    fcntl.ioctl(faults, UFFDIO_REGISTER, struct.pack("4Q", address, len(buffer), 1, 0))
    with open(f"/proc/{pid}/environ", "rb", 0) as entry, ThreadPoolExecutor() as threads:
        threads.submit(entry.readinto, buffer)
        try:
            os.read(faults, 32)
            yield
        finally:
            os.close(faults)


def subreapers_by_process(guest, name):
    return {
        pid: subreaper
        for subreaper in processes.children(guest)
        for pid in processes.children(subreaper)
        if processes.read(f"/proc/{pid}/comm").startswith(name)
    }


def has_ended(pid):
    return not (found := processes.find(pid)) or found.is_ending()


@needs_root
def test_the_guest_outlives_a_kill_that_frees_no_memory_at_first():
    with opened(memory="64m", files={"kept": "text"}) as (box, container):
        # One subreaper alone often finds the few pages that it needs.
        commands = [box.spawn(["python3", "-c", HOG_ON_A_SIGNAL]) for _ in range(HOGS)]
        eventually(lambda: box.exec("ls | grep -c ready").stdout == f"{HOGS}\n")
        guest = inspect(container)["State"]["Pid"]
        subreapers = subreapers_by_process(guest, b"python")
        with stopped(psutil.Process(guest)), contextlib.ExitStack() as readers:
            for pid in (*subreapers, *subreapers.values()):
                readers.enter_context(being_read(pid))
            for hog in subreapers:
                processes.send_signal(hog, signal.SIGUSR1)
            eventually(lambda: all(map(has_ended, subreapers.values())))
        assert [command.wait().status for command in commands] == ["memory_limit"] * HOGS
        assert box.exec("cat kept").stdout == "text"


@needs_root
def test_a_whole_container_that_runs_out_of_memory_is_a_memory_limit():
    with opened(memory=hutch.UNLIMITED, disk="256m") as (box, container):
        docker("update", "--memory=60m", "--memory-swap=60m", container)  # and no watchdog
        # A file in memory belongs to no process, so the guest is larger than the code.
        wait = "echo 0 > /proc/self/oom_score_adj; mkfifo go; read line < go"
        command = box.spawn(f"{wait}; exec fallocate --length 250M big")
        eventually(lambda: box.files.exists("go"))
        guest = inspect(container)["State"]["Pid"]
        with stopped(psutil.Process(guest)):  # or it ends the command when its subreaper is killed
            Path(f"/proc/{guest}/root/workspace/go").write_text("\n")
            eventually(lambda: has_ended(guest))
        result = command.wait()
        assert (result.status, result.oom_killed, box.closed) == ("memory_limit", True, True)


@pytest.mark.parametrize("security", [{}, {"capabilities": ["CHOWN"]}], ids=str)
def test_the_kernel_picks_the_code_then_its_subreaper_then_the_guest(security):
    with opened(security=security) as (box, _), box.shell() as shell:
        box.exec("true")
        scores = shell.run("cat /proc/{self,$PPID,1}/oom_score").stdout.split()
    code, subreaper, guest = map(int, scores)
    assert code > subreaper > guest


def test_the_code_can_reach_the_guests_score_by_no_descriptor_or_path():
    with opened() as (box, _):
        assert box.exec("ls /proc/self/fd").stdout.split() == ["0", "1", "2", "3"]
        assert "Permission denied" in box.exec("echo 1000 > /proc/1/oom_score_adj").stderr
