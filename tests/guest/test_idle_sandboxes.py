"""A sandbox in which nothing runs is not polled, and nothing can run there unnoticed."""

import contextlib
import os
import subprocess
import sys
import time

import pytest
from support_callers import call, parametrize  # noqa: F401

from hutch._guest.server.limits import idle, watchdog
from hutch._guest.server.loop import Loop
from hutch._os import processes
from hutch.testing._expect import eventually

# ruff: noqa: F811

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs /proc")

ROOM = 2**40  # so much that a poll is skipped for longer than a test waits
PRELUDE = "import ctypes, os, threading, time\nwait = lambda: os.read(0, 1)\n"
READY = "os.write(1, b'!')"
# Each sleeps until it is sent a byte, and then does little or nothing in its first thread.
SLEEPERS = {
    "briefly": f"{READY}; wait(); wait()",
    "thread": f"""
threading.Thread(target=lambda: ({READY}, wait(), wait())).start()
time.sleep(60)
""",
    "last-thread": f"""
threading.Thread(target=lambda: ({READY}, wait(), wait(), os._exit(0))).start()
ctypes.CDLL(None).pthread_exit(0)
""",
    "child": f"os.wait() if os.fork() else ({READY}, wait(), wait())",
    "exit": f"{READY}; wait()",
}


class Polled:
    """A poll like a watchdog's, of one program and its descendants."""

    def __init__(self, child, room=ROOM):
        self.child, self.room, self.loop = child, room, Loop()
        self.idle = idle.IdleWatch(self.loop, self.code_processes)
        self.made, self.is_skipped = 0, False
        self.poll()

    def code_processes(self):
        found = [self.child.pid, *processes.children(self.child.pid)]
        return list(filter(None, map(processes.find, found)))

    def poll(self):
        self.is_skipped = self.idle.skips(self.poll, self.room, 0.002)
        if not self.is_skipped:
            self.made += 1
            self.loop.call_later(0.002, self.poll)

    def run_until(self, condition):
        deadline = time.monotonic() + 10
        while not condition():
            assert time.monotonic() < deadline
            self.loop.call_later(0.05, int)
            self.loop.run_once()

    def fall_idle(self):
        self.run_until(lambda: self.is_skipped and self.loop.waiter)

    def await_poll(self):
        before = self.made
        self.run_until(lambda: self.made > before)


@pytest.fixture
def polled():
    def start(code, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        child = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", PRELUDE + code], **pipes)
        )
        stack.callback(child.kill)
        assert child.stdout.read(1) == b"!"
        started = Polled(child, **options)
        stack.callback(started.idle.close)
        return started

    with contextlib.ExitStack() as stack:
        yield start


def all_sleep(watched):
    folders = [processes.thread_folders(each.identity[0]) for each in watched.code_processes()]
    return all(processes.is_asleep(thread) for each in folders for thread in each)


@pytest.mark.parametrize("way", SLEEPERS)
def test_polls_are_skipped_until_the_code_wakes(polled, way):
    watched = polled(SLEEPERS[way])
    watched.fall_idle()
    watched.child.stdin.write(b"!")
    watched.await_poll()


def test_a_poll_is_made_after_the_code_last_ran(polled):
    watched = polled(f"while {READY}: wait()")
    watched.fall_idle()
    for _ in range(20):
        watched.child.stdin.write(b"!")
        watched.child.stdout.read(1)
        eventually(lambda: all_sleep(watched), "it does not sleep")
        watched.idle._next_try = 0
        assert not watched.idle.skips(int, ROOM, 1)  # another poll is first to find it asleep
        watched.poll()
        assert not watched.is_skipped


def test_code_that_is_running_is_not_idle_although_its_counters_stand_still(polled, monkeypatch):
    """As they do between two ticks, and for a second on a CPU that has none."""
    monkeypatch.setattr(os, "pread", lambda *_: b"1 1 1\n")
    watched = polled(f"{READY}\nwhile True: pass")
    watched.poll()
    assert watched.made == 2


def test_a_kernel_that_keeps_no_counters_is_always_polled(polled, monkeypatch):
    monkeypatch.setattr(os, "pread", lambda *_: b"0 0 0\n")
    watched = polled(f"{READY}; wait()")
    eventually(lambda: all_sleep(watched), "it does not sleep")
    watched.idle._next_try = 0
    watched.poll()
    watched.poll()
    assert watched.made == 3


def test_a_child_that_is_forked_just_before_its_parent_is_found_asleep_is_watched(polled):
    watched = polled(f"{READY}; wait(); os.wait() if os.fork() else ({READY}, wait())")
    watched.idle.close()
    before = watched.idle._threads()
    watched.child.stdin.write(b"!")
    watched.child.stdout.read(1)
    eventually(lambda: all_sleep(watched), "they do not sleep")
    watched.idle._threads = iter([before, watched.idle._threads()]).__next__
    watched.idle._next_try = 0
    watched.poll()
    watched.idle._next_try = float("inf")
    watched.poll()
    assert not watched.is_skipped


@pytest.mark.parametrize("is_skipped_yet", [False, True])
def test_whatever_the_guest_does_ends_the_skipping(polled, is_skipped_yet):
    watched = polled(f"while {READY}: wait()")
    watched.fall_idle()
    if not is_skipped_yet:
        watched.idle._skipping.clear()
        watched.loop.waiter = None
    with open(os.devnull) as ready:
        watched.loop.on_readable(ready.fileno(), int)
        watched.loop.run_once()
        watched.loop.on_readable(ready.fileno(), None)
    if is_skipped_yet:
        watched.await_poll()
    else:
        assert not watched.idle.skips(watched.poll, ROOM, 1)


def test_an_idle_sandbox_is_still_polled_for_what_the_kernel_adds(polled):
    watched = polled(f"{READY}; wait()", room=2**20)
    watched.fall_idle()
    watched.await_poll()


def test_closing_leaves_no_descriptor(polled):
    watched = polled(f"{READY}; wait()")
    watched.idle.close()
    before = os.listdir("/proc/self/fd")
    watched.fall_idle()
    assert os.listdir("/proc/self/fd") != before
    watched.idle.close()
    assert os.listdir("/proc/self/fd") == before


# It wakes by itself and says nothing, so that the guest has only its own checks to go by.
HOG = """
import contextlib, os, threading, time
def memory(): hog.kept = [b"x" * 2**20 for _ in range(128)]
def disk():
    with open("big", "wb") as file:
        for _ in range(64): file.write(b"x" * 2**20)
def processes():
    with contextlib.suppress(RuntimeError):
        for _ in range(40): threading.Thread(target=time.sleep, args=[9], daemon=True).start()
def hog():
    time.sleep(0.4)
    {}
    time.sleep(0.5)  # and is gone before a poll that is made only for the kernel's sake
    os.path.exists("big") and os.remove("big")
    os._exit(0)
threading.Thread(target=hog).start()
time.sleep(9)
"""
IN_A_CHILD = "os.fork() or ({}(), time.sleep(0.5), os._exit(0))"


@parametrize("native-ordinary", "landlock-ordinary")
@pytest.mark.parametrize("way", ["{}()", IN_A_CHILD], ids=["thread", "child"])
def test_a_sleeper_that_wakes_is_held_to_its_limits(call, way):
    program = """
        limits = {"memory": "96m", "disk": "32m", "processes": 20}
        options = {"backend": backend, "workspace": "sleeper", **limits}
        seen = {name: [*hutch.run(code, **options).limits_hit] for name, code in hogs.items()}
        hutch.workspaces.remove("sleeper", backend=backend)
        print(json.dumps(seen))
    """
    names = ["memory", "disk"] if way == IN_A_CHILD else ["memory", "processes", "disk"]
    hogs = {name: HOG.format(way.format(name)) for name in names}
    assert call(program, hogs=hogs) == {name: [name] for name in names}


@parametrize("landlock", "landlock-ordinary")
def test_the_files_of_a_sleeping_sandbox_are_seldom_counted_but_not_never(call):
    """Each count lists the folder, which renews a time of access that lies far back."""
    program = """
        import os, time
        def is_counted():
            os.utime(box.workdir, (0, 0))
            time.sleep(0.2)  # many polls long
            return os.stat(box.workdir).st_atime > 0
        with hutch.Sandbox(backend=backend, disk="8m", files={"a": "a"}) as box:
            busy = box.spawn("while :; do :; done")
            seen = [any(is_counted() for _ in range(25))]
            busy.kill()
            sleeper = box.spawn("sleep 20")
            seen.append(all(is_counted() for _ in range(25)))
            with open(f"{box.workdir}/late", "wb") as file:  # as a file system allots blocks late
                file.write(b"x" * 2**24)
            print(json.dumps([*seen, sleeper.wait().status]))
    """
    while_busy, always_while_asleep, status = call(program)
    if not while_busy:
        pytest.skip("this file system keeps no times of access")
    assert (always_while_asleep, status) == (False, "disk_limit")


def test_the_memory_of_a_sleeping_sandbox_is_seldom_measured(polled):
    watched = polled(f"{READY}; wait()")
    watched.idle.close()
    watched.loop = Loop()
    dog, measured = watchdog.Watchdog(watched), []
    dog._tallies.append(watchdog.UsageTally(None, {"memory": ROOM, "processes": None}, 1))
    dog.enforce = lambda: measured.append("memory")
    dog._periodic_poll()
    watched.run_until(lambda: watched.loop.waiter)
    measured.clear()
    watched.child.stdin.write(b"!")
    watched.run_until(lambda: measured)
    dog.close()
