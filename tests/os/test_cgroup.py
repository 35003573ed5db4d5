"""Real cgroups with real processes in them. Every hog is bounded by itself."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hutch._launch.cgroups.cgroup_tree import CgroupTree, may_need_scope
from hutch._launch.cgroups.membership import NoCgroupError
from hutch._launch.cgroups.systemd import scope_command
from hutch._os.cgroup import Cgroup, CgroupV2
from hutch._os.locked_dirs import remove_cgroups

MIB = 1 << 20

# Starts programs for the tests. In a user's scope only its descendants may join a cgroup.
SPAWNER = """
import os, signal, socket, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
channel = socket.socket(fileno=0)
channel.send(b"ready")
while True:
    code, descriptors, _, _ = socket.recv_fds(channel, 65536, 16)
    if not code:
        break
    if os.fork() == 0:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        output, *entrances = descriptors
        os.dup2(output, 1)
        def join():
            for entrance in entrances:
                os.write(entrance, b"0")
        if b"join()" not in code:
            join()
        exec(code)
        os._exit(0)
    for descriptor in descriptors:
        os.close(descriptor)
"""

SLEEP = "import time; print('up', flush=True); time.sleep(60)"
SPIN = """
import time
while time.process_time() < 0.3: pass
"""
EAT = "data = b'x' * (128 << 20); print('survived', flush=True)"
FORK_TEN = """
import time
refused = 0
children = []
for _ in range(10):
    try:
        children.append(os.fork() or time.sleep(60) or os._exit(0))
    except BlockingIOError:
        refused += 1
for pid in children:
    os.kill(pid, 9)
    os.waitpid(pid, 0)
print(refused, flush=True)
"""
# Twenty processes, each of which keeps replacing itself with a child. The dead are reaped.
KEEP_FORKING = """
import time
end = time.monotonic() + 30
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(20):
    if os.fork() == 0:
        while time.monotonic() < end:
            try:
                if os.fork():
                    break
                os.setsid()
            except BlockingIOError:
                pass
        os._exit(0)
print('up', flush=True)
"""


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Lab:
    def __init__(self, tree, channel):
        self.tree, self.channel = tree, channel
        self.cleanup = contextlib.ExitStack()

    def create(self, memory=None, cpus=None, processes=None, nested=False):
        if cpus is not None and not self.tree.limits_cpu:
            pytest.skip("there is no cpu controller here")
        cgroup = self.tree.create(memory=memory, cpus=cpus, processes=processes, nested=nested)
        self.cleanup.callback(wait_until, lambda: cgroup.kill() and cgroup.remove())
        return cgroup

    def start(self, cgroup, code):
        """Run `code` in the cgroup. Return its output, which ends when all its processes have."""
        reader, writer = os.pipe()
        descriptors = [writer, *cgroup.open_join_fds()]
        socket.send_fds(self.channel, [code.encode()], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return self.cleanup.enter_context(os.fdopen(reader))

    def run(self, cgroup, code):
        output = self.start(cgroup, code).read().strip()
        wait_until(lambda: cgroup.process_count() == 0)
        return output

    def folders(self):
        return [path for top in self.tree.paths for path in Path(top).rglob("*") if path.is_dir()]


@contextlib.contextmanager
def skipped_without_cgroups():
    try:
        yield
    except NoCgroupError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def spawner():
    command = [sys.executable, "-IS", "-c", SPAWNER]
    with skipped_without_cgroups():
        try:
            tree = CgroupTree.acquire()
        except NoCgroupError:
            if not may_need_scope():
                raise
            tree, command = None, scope_command(command)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with subprocess.Popen(command, stdin=theirs) as process, ours:
        theirs.close()
        assert ours.recv(5) == b"ready"
        with skipped_without_cgroups():
            tree = tree or CgroupTree.in_scope(process.pid)
        yield tree, ours
        assert all(map(remove_cgroups, tree.paths))
    for lock in tree.locks:
        os.close(lock)


@pytest.fixture
def lab(spawner):
    descriptors = os.listdir("/proc/self/fd")
    lab = Lab(*spawner)
    with lab.cleanup:
        yield lab
    assert lab.folders() == []
    assert set(os.listdir("/proc/self/fd")) <= set(descriptors)  # an earlier test's may close


def test_memory_limit_kills_a_hog(lab):
    cgroup = lab.create(memory=32 * MIB)
    assert cgroup.oom_kills() == 0
    assert lab.run(cgroup, EAT) == ""
    assert cgroup.oom_kills() == 1


def test_oom_kill_is_charged_to_its_command_and_spares_the_others(lab):
    sandbox = lab.create(memory=32 * MIB, nested=True)
    hog, bystander = sandbox.child(), sandbox.child()
    lab.start(bystander, SLEEP).readline()
    assert lab.run(hog, EAT) == ""
    assert (hog.oom_kills(), bystander.oom_kills(), sandbox.oom_kills()) == (1, 0, 1)
    wait_until(hog.remove)
    assert sandbox.oom_kills() == 1
    time.sleep(0.5)  # for systemd to stop the scope, if it were to
    assert bystander.process_count() == 1
    assert lab.run(sandbox.child(), "print('alive', flush=True)") == "alive"


def test_each_command_has_its_own_peak_and_cpu_time(lab):
    sandbox = lab.create(memory=256 * MIB, nested=True)
    busy, idle = sandbox.child(), sandbox.child()
    assert lab.run(busy, SPIN + EAT) == "survived"
    lab.run(idle, "pass")
    assert idle.cpu_time() < 0.25 < busy.cpu_time() <= sandbox.cpu_time() < 20
    if busy.peak_memory() is not None:
        assert idle.peak_memory() < 16 * MIB < 128 * MIB <= busy.peak_memory() < 160 * MIB


def test_memory_counts_the_heap_and_tmpfs_but_not_cached_files(lab, tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("temporary files are not on a disk")
    sandbox = lab.create(memory=256 * MIB, nested=True)
    code = f"""
heap = b'x' * (16 << 20)
import ctypes
shared = ctypes.CDLL(None).memfd_create(b'shared', 0)
cached = os.open('{tmp_path}/file', os.O_WRONLY | os.O_CREAT)
for descriptor in (shared, cached, cached, cached):
    os.write(descriptor, heap)
{SLEEP}"""
    lab.start(sandbox.child(), code).readline()
    wait_until(lambda: 31 * MIB < sandbox.memory() < 48 * MIB, 5)


@pytest.mark.parametrize("nested", [False, True])
def test_socket_buffers_are_limited_too(lab, nested):
    code = """
server, kept, sent = socket.create_server(('127.0.0.1', 0)), [], 0
for _ in range(40):
    kept += socket.create_connection(server.getsockname()), server.accept()[0]
    kept[-2].setblocking(False)
    try:
        for _ in range(64):
            sent += kept[-2].send(bytes(65536))
    except BlockingIOError:
        pass
print(sent >> 20, flush=True)
"""
    sandbox = lab.create(memory=16 * MIB, nested=nested)
    assert int(lab.run(sandbox.child() if nested else sandbox, code) or 0) < 32  # or it was killed


def test_process_limit_refuses_forks(lab):
    cgroup = lab.create(processes=4)
    assert lab.run(cgroup, FORK_TEN) == "7"
    assert cgroup.refused_forks() == 7


def test_command_counts_only_forks_refused_since_its_mark(lab):
    sandbox = lab.create(processes=4, nested=True)
    first, second = sandbox.child(), sandbox.child()
    first.mark()
    assert lab.run(first, FORK_TEN) == "7"
    assert first.refused_forks() == 7
    wait_until(first.remove)
    second.mark()
    assert second.refused_forks() == 0
    assert lab.run(second, FORK_TEN) == "7"
    assert (second.refused_forks(), sandbox.refused_forks()) == (7, 14)


def test_process_count_includes_threads(lab):
    sandbox = lab.create(nested=True)
    code = f"import _thread, time; _thread.start_new_thread(time.sleep, (60,)); {SLEEP}"
    lab.start(sandbox.child(), code).readline()
    assert sandbox.process_count() == 2


def test_only_the_living_commands_processes_are_counted_as_theirs(lab):
    sandbox = lab.create(nested=True)
    running, on_standby, dead = (sandbox.child() for _ in range(3))
    # Its parent stays outside the cgroup and does not reap it, like a guest that has yet to.
    unreaped = """
if not (child := os.fork()):
    join()
    os._exit(0)
os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
signal.alarm(60)
print(os.getpid(), flush=True)
signal.pause()
"""
    running.mark()
    dead.mark()
    lab.start(running, SLEEP).readline()
    lab.start(on_standby, SLEEP).readline()
    lab.cleanup.callback(os.kill, int(lab.start(dead, unreaped).readline()), signal.SIGKILL)
    wait_until(dead.kill)
    assert (sandbox.process_count(), sandbox.processes_of_commands()) == (3, 1)


def test_cpu_quota_slows_a_command(lab):
    command = lab.create(cpus=0.1, nested=True).child()
    start = time.monotonic()
    lab.run(command, SPIN)
    assert command.cpu_time() > 0.25
    assert time.monotonic() - start > 2


@pytest.mark.parametrize("huge", [1 << 22, (1 << 22) + 1, 1 << 40, 1 << 64, 10**30])
def test_huge_limits_do_not_wrap_around(lab, huge):
    cpus = float(huge) if lab.tree.limits_cpu else None
    cgroup = lab.create(memory=huge << 12, cpus=cpus, processes=huge)
    assert lab.run(cgroup, FORK_TEN) == "0"


@pytest.mark.parametrize(("cpus", "share"), [(0.005, 0.005), (1e-9, 0.001)])
def test_tiny_cpu_share_gets_a_longer_period(lab, cpus, share):
    lab.create(cpus=cpus)
    names = ["cpu.max"] if lab.tree.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    files = [folder / name for folder in lab.folders() for name in names]
    quota, period = " ".join(file.read_text() for file in files if file.exists()).split()
    assert int(quota) / int(period) == share


def test_quota_above_the_callers_own_leaves_that_one_in_force(lab):
    if lab.tree.version != 1 or not lab.tree.limits_cpu:
        pytest.skip("only cgroup v1 refuses such a quota")
    (quota,) = (file for top in lab.tree.paths for file in Path(top).glob("cpu.cfs_quota_us"))
    quota.write_text("10000")
    lab.cleanup.callback(quota.write_text, "-1")
    start = time.monotonic()
    lab.run(lab.create(cpus=2), SPIN)
    assert time.monotonic() - start > 2


def test_failed_creation_leaves_nothing_behind(lab):
    with pytest.raises(OSError, match=r"pids\.max"):
        lab.create(processes=-1)
    assert lab.folders() == []


def test_process_without_privileges_joins_from_other_namespaces(lab):
    cgroup = lab.create()
    code = f"""
import ctypes
if os.geteuid() == 0:
    os.setuid(65534)
NEW_USER, NEW_CGROUP, NEW_PID = 0x10000000, 0x2000000, 0x20000000
if ctypes.CDLL(None).unshare(NEW_USER | NEW_CGROUP | NEW_PID):
    print('blocked', flush=True)
elif os.fork() == 0:
    join()
    {SLEEP}
"""
    if lab.start(cgroup, code).readline() == "blocked\n":
        pytest.skip("user namespaces are blocked here")
    assert cgroup.process_count() == 1


def test_kill_ends_one_command_and_no_other(lab):
    sandbox = lab.create(nested=True)
    victim, bystander = sandbox.child(), sandbox.child()
    output = lab.start(victim, SLEEP)
    output.readline()
    lab.start(bystander, SLEEP).readline()
    wait_until(victim.kill)
    assert output.read() == ""
    assert bystander.process_count() == 1
    assert lab.run(sandbox.child(), FORK_TEN) == "0"


@pytest.mark.parametrize("target", ["command", "sandbox"])
def test_kill_wins_against_constant_forking(lab, target):
    sandbox = lab.create(processes=500, nested=True)
    command = sandbox.child()
    output = lab.start(command, KEEP_FORKING)
    output.readline()
    start = time.monotonic()
    wait_until((command if target == "command" else sandbox).kill, 10)
    assert output.read() == ""
    assert time.monotonic() - start < 10


def test_one_pass_kills_more_processes_than_fit_in_a_batch(lab):
    cgroup = lab.create()
    code = f"import time\nfor _ in range(150): os.fork() or time.sleep(60) or os._exit(0)\n{SLEEP}"
    output = lab.start(cgroup, code)
    output.readline()
    start = time.monotonic()
    cgroup.kill()
    assert output.read() == ""
    assert time.monotonic() - start < 30


def test_forks_that_fail_because_of_a_kill_are_not_refusals(lab, monkeypatch):
    if lab.tree.version != 1:
        pytest.skip("cgroup v2 kills in one step")
    sandbox = lab.create(nested=True)
    command = sandbox.child()
    code = """
print('up', flush=True)
try:
    for _ in range(100_000):
        os.waitpid(os.fork() or os._exit(0), 0)
except BlockingIOError:
    print('refused', flush=True)
"""
    output = lab.start(command, code)
    output.readline()
    with monkeypatch.context() as patch:
        patch.setattr("_signal.pidfd_send_signal", lambda *_: None, raising=False)
        patch.setattr("os.kill", lambda *_: None)  # for a Python that has no pidfds
        command.kill()
    assert output.readline() == "refused\n"
    assert (command.refused_forks(), sandbox.refused_forks()) == (0, 0)


def test_kill_spares_a_stranger_that_took_over_a_listed_pid(lab, monkeypatch):
    if lab.tree.version != 1:
        pytest.skip("cgroup v2 kills in one step")
    cgroup = lab.create()
    lab.start(cgroup, SLEEP).readline()
    with subprocess.Popen(["sleep", "60"]) as stranger:
        members, stale = cgroup._members, [{stranger.pid}, {stranger.pid}]
        monkeypatch.setattr(cgroup, "_members", lambda: stale.pop() if stale else members())
        wait_until(cgroup.kill)
        stranger.terminate()
    assert stranger.returncode == -signal.SIGTERM


def test_kill_works_without_pidfds_or_a_kill_file(lab, monkeypatch):
    def open_on_old_kernel(path, *arguments, open=os.open, **keywords):
        return open(str(path).replace("cgroup.kill", "missing"), *arguments, **keywords)

    sandbox = lab.create(nested=True)
    output = lab.start(sandbox.child(), SLEEP)
    output.readline()
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.setattr(os, "open", open_on_old_kernel)
    wait_until(sandbox.kill)
    assert output.read() == ""


def test_no_process_acts_on_anothers_death_however_slow_the_kill(lab, monkeypatch):
    code = """
ends = list(socket.socketpair())
own = ends.pop(bool(os.fork()))
ends.pop().close()
os.write(1, b"up\\n")
own.settimeout(60)
own.recv(1)
os.write(1, b"the other has died")
"""
    sandbox = lab.create(nested=True)
    output = lab.start(command := sandbox.child(), code)
    assert output.readline() == output.readline() == "up\n"
    send = signal.pidfd_send_signal
    monkeypatch.setattr(CgroupV2, "_signal_all", Cgroup._signal_all)  # as before Linux 5.14
    monkeypatch.setattr("_signal.pidfd_send_signal", lambda *args: (send(*args), time.sleep(0.1)))
    wait_until(command.kill)
    assert output.read() == ""


def test_throttled_sandbox_dies_without_waiting_for_its_quota(lab):
    sandbox = lab.create(cpus=0.001, nested=True)
    code = "data = b'x' * (64 << 20)\njoin()\nfor _ in range(10**9): pass"
    lab.start(sandbox.child(), code)
    wait_until(sandbox.process_count)
    time.sleep(0.2)
    quota = Path(sandbox._quota[0])
    sandbox.kill()
    assert quota.read_text().split()[0] in ("-1", "max")
    wait_until(sandbox.kill)


def test_killing_a_command_keeps_the_sandboxs_quota(lab):
    sandbox = lab.create(cpus=0.1, nested=True)
    victim = sandbox.child()
    lab.start(victim, SLEEP).readline()
    wait_until(victim.kill)
    start = time.monotonic()
    lab.run(sandbox.child(), SPIN)
    assert time.monotonic() - start > 2


def test_remove_waits_for_an_empty_cgroup_and_can_be_repeated(lab):
    sandbox = lab.create(nested=True)
    command = sandbox.child()
    lab.start(command, SLEEP).readline()
    assert not command.remove()
    assert not sandbox.remove()
    assert not all(map(remove_cgroups, map(str, lab.folders())))
    assert command.cpu_time() > 0
    wait_until(sandbox.kill)
    wait_until(sandbox.remove)
    assert lab.folders() == []
    assert sandbox.remove() and command.remove() and sandbox.kill() and command.kill()


def test_remove_cgroups_takes_a_whole_tree(lab):
    lab.create(nested=True).child()
    for folder in lab.folders():
        if str(folder.parent) in lab.tree.paths:
            assert remove_cgroups(str(folder))
            assert remove_cgroups(str(folder))
    assert lab.folders() == []
