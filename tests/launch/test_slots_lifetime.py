"""Which runs share a slot, what a slot survives, and when it goes away."""

import asyncio
import json
import os
import shutil
import threading
from pathlib import Path

import psutil
import pytest
from support_needs import require_backend
from support_slots import (
    EVERY,
    OWN,
    Caller,
    await_end,
    backend,
    has_ended,
    on,
    printed,
    served,
)

import hutch
from hutch.testing._expect import eventually

pytest_plugins = ["support_slots"]

MIB = 2**20
LIMITS = {"memory": "64m", "disk": "4m", "processes": 12, "max_output": 5000}
SLEEP = "import time; time.sleep(60)"


@pytest.fixture(params=OWN)
def name(request):
    require_backend(request.param)
    return request.param


def guests_of(runs, code="", **policy):
    """For `Caller.call`."""
    served.clear()
    for _ in range(runs):
        hutch.run(code, backend=backend, **policy).check()
    return served


def assert_serves_exactly(slots, result):
    assert (result.status, result.exit_code, result.limits_hit) == ("ok", 0, frozenset())
    assert (result.stdout, result.stderr, result.truncated) == ("next\n", "", False)
    assert 0 < result.usage.peak_memory < 32 * MIB
    assert 0 <= result.usage.cpu_time < 0.15


# Sharing


@on(*OWN)
def test_a_policys_only_run_leaves_no_slot(slots):
    slots.run("", timeout=41.5).check()
    await_end(slots.slot)


@on(*OWN)
@pytest.mark.parametrize(
    "other",
    [{"timeout": 42}, {"env": {"WORD": "other"}}, {"memory": "99m"}, {"warm": False}],
    ids=["timeout", "env", "memory", "warm"],
)
def test_different_policies_never_share_a_slot(slots, other):
    used = [set(), set()]
    for runs in (1, 2, 3):  # or each of two slots that take turns could stay with one policy
        for guests, policy in zip(used, ({}, other), strict=True):
            guests.update(slots.call(guests_of, runs, **policy))
    assert not used[0] & used[1]
    assert max(map(len, used)) < 6


@on("native")
@pytest.mark.parametrize("case", ["strict", "capabilities", "unconfined", "profile", "write"])
def test_a_careful_or_loosened_policy_gets_a_new_sandbox_each_time(slots, case, tmp_path):
    (profile := tmp_path / "profile.json").write_text('{"defaultAction": "SCMP_ACT_ALLOW"}')
    (folder := tmp_path / "folder").mkdir()
    policy = {
        "strict": {"policy": "strict"},
        "capabilities": {"security": hutch.Security(capabilities=["CHOWN"])},
        "unconfined": {"security": hutch.Security(seccomp_profile="unconfined")},
        "profile": {"security": hutch.Security(seccomp_profile=str(profile))},
        "write": {"write": [folder]},
    }[case]
    assert len(set(slots.call(guests_of, 5, **policy))) == 5


@on(*OWN)
def test_a_lasting_sandbox_neither_gets_a_slot_nor_becomes_one(slots):
    def open_some():
        served.clear()
        for _ in range(4):
            with hutch.Sandbox(backend=backend) as box:
                box.run("").check()
        return served

    slot = slots.kept_slot()
    assert len({slot, *slots.call(open_some)}) == 5


@on(*OWN)
def test_a_forked_caller_leaves_its_parents_slots_alone(slots):
    def run_in_fork():
        readable, writable = os.pipe()
        if (pid := os.fork()) == 0:
            served.clear()
            for _ in range(4):
                hutch.run("", backend=backend).check()
            os.write(writable, repr(served).encode())
            os._exit(0)
        os.close(writable)
        os.waitpid(pid, 0)
        with open(readable) as file:
            return file.read()

    slot = slots.kept_slot()
    forks = json.loads(slots.call(run_in_fork))
    assert slot not in forks
    assert len(set(forks)) < 4
    await_end(*forks)
    assert_serves_exactly(slots, slots.next_in(slot, "print('next')"))


@on(*OWN)
def test_handles_on_a_run_that_is_over_cannot_reach_the_next(slots):
    def meddle():
        from hutch._client.connection import GuestConnection

        start, handles, errors = GuestConnection.start, {}, []

        async def start_then_meddle(self, command):
            process = await start(self, command)
            if old := handles.get(served[-1]):
                connection, old_process = old
                for attempt in (
                    lambda: connection.remove((connection.workdir,), "kept", recursive=False),
                    connection.reset,
                    connection.measure,
                ):
                    try:
                        await asyncio.wait_for(attempt(), 5)  # its reply would go to the new run
                    except hutch.SandboxClosedError as error:
                        errors.append(error)
                old_process.signal(9)
                old_process.kill()
                connection.freeze_after(0)
                await connection.close()
            handles[served[-1]] = self, process
            return process

        GuestConnection.start = start_then_meddle
        try:
            code, results = "import time; time.sleep(0.02); print(open('kept').read())", []
            while not errors and len(results) < 8:
                results.append(hutch.run(code, backend=backend, files={"kept": "next"}, timeout=9))
        finally:
            GuestConnection.start = start
        return results, len(errors)

    results, refusals = slots.call(meddle)
    assert {(each.status, each.stdout) for each in results} == {("ok", "next\n")}
    assert refusals == 3


# After a run that went wrong

THREADS = f"""
import threading, time
for _ in range(30):
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
{SLEEP}
"""
ENDINGS = {
    "error": "import os, time\nwhile time.process_time() < 0.2: pass\nos.abort()",
    "memory_limit": f"held = b'x' * {128 * MIB}\n{SLEEP}",
    "process_limit": THREADS,
    "disk_limit": f"open('big', 'wb').write(bytes({8 * MIB}))\n{SLEEP}",
    "output_limit": f"print('x' * 99999, flush=True)\n{SLEEP}",
}


@on(*EVERY)
@pytest.mark.parametrize("status", ENDINGS)
def test_the_result_after_a_limit_is_exact(slots, status):
    policy = LIMITS | {"on_output_limit": "kill"}
    first, second = slots.in_one_slot(ENDINGS[status], "print('next')", **policy)
    assert first.status == status
    assert_serves_exactly(slots, second)
    assert second.enforced == first.enforced
    failed = slots.next_in(slots.slot, "raise SystemExit(3)", **policy)
    assert (failed.status, failed.exit_code, failed.limits_hit) == ("error", 3, frozenset())
    assert slots.next_in(slots.slot, ENDINGS[status], **policy).status == status


@on("native", "native-ordinary")
def test_a_refused_thread_is_reported_in_a_batch_too(slots):
    def statuses(code, **limits):
        outcomes = hutch.run_many([code] * 30, backend=backend, concurrency=1, **limits)
        return {outcome.result.status for outcome in outcomes}

    assert slots.call(statuses, THREADS, **LIMITS) == {"process_limit"}


@on(*EVERY)
def test_each_run_has_the_whole_of_its_time(slots):
    burn = "import time\nwhile time.process_time() < {}: pass"
    slot = slots.kept_slot(cpu_time=0.2)
    assert slots.next_in(slot, burn.format(30), cpu_time=0.2).status == "cpu_limit"
    result = slots.next_in(slot, burn.format(0.05), cpu_time=0.2)
    assert (result.status, result.limits_hit) == ("ok", frozenset())
    assert 0.03 < result.usage.cpu_time < 0.2


@on(*OWN)
def test_the_result_after_a_timeout_is_exact(slots):
    def run_for(seconds, code):
        """The policy is the same, and only this command's time is short."""
        from hutch._client.connection import GuestConnection

        start = GuestConnection.start
        GuestConnection.start = lambda self, command: start(self, command._replace(timeout=seconds))
        try:
            return hutch.run(code, backend=backend), served[-1]
        finally:
            GuestConnection.start = start

    slots.kept_slot()
    result, slot = slots.call(run_for, 0.05, SLEEP)
    assert result.status == "timeout"
    assert_serves_exactly(slots, slots.next_in(slot, "print('next')"))


@on(*EVERY)
def test_the_result_after_a_cancel_is_exact(slots):
    def cancel_once_it_prints(code):
        cancel = threading.Event()
        result = hutch.run(code, backend=backend, cancel=cancel, on_stdout=lambda _: cancel.set())
        return result, served[-1]

    slots.kept_slot()
    result, slot = slots.call(cancel_once_it_prints, f"print(1, flush=True)\n{SLEEP}")
    assert result.status == "cancelled"
    assert_serves_exactly(slots, slots.next_in(slot, "print('next')"))


@on(*OWN)
def test_a_task_that_is_cancelled_at_any_stage_leaves_nothing_for_the_next_run(slots):
    def cancel_often():
        async def each_stage():
            plant, look = "open('left', 'w'); print(1)", "import os; print(os.listdir())"
            for moment in range(25):
                task = asyncio.create_task(hutch.arun(plant, backend=backend, stdin="x" * 99999))
                await asyncio.wait([task], timeout=0.0001 * 1.25**moment)
                task.cancel()
                await asyncio.wait([task])
                results.append(await hutch.arun(look, backend=backend))

        results = []
        asyncio.run(each_stage())
        return {(each.status, each.stdout) for each in results}

    slots.kept_slot()
    assert slots.call(cancel_often) == {("ok", "['main.py']\n")}


@on("native-ordinary")
def test_the_watchdog_counts_system_v_memory_in_a_reused_slot(slots):
    hog = f"""
        import ctypes, time
        libc = ctypes.CDLL(None)
        libc.shmat.restype = ctypes.c_void_p
        for _ in range(16):
            address = libc.shmat(libc.shmget(0, {8 * MIB}, 0o1600), None, 0)
            ctypes.memset(address, 1, {8 * MIB})
            libc.shmdt(ctypes.c_void_p(address))
        time.sleep(5)
    """
    first, second = slots.in_one_slot(hog, "import time; time.sleep(0.1); print('next')", **LIMITS)
    assert first.status == "memory_limit"
    assert_serves_exactly(slots, second)
    assert slots.next_in(slots.slot, hog, **LIMITS).status == "memory_limit"


# Killed from outside


def victim(slots, slot, role):
    return slots.forker(slot) if role == "forker" else psutil.Process(slot)


@on(*EVERY)
@pytest.mark.parametrize("role", ["guest", "forker"])
def test_a_slot_that_is_killed_while_it_waits_is_replaced(slots, role):
    slot = slots.kept_slot()
    forker = slots.forker(slot)
    eventually(lambda: is_renewed(slots, slot), "the slot was not renewed")
    family = [slot, forker.pid, *(each.pid for each in forker.children())]
    victim(slots, slot, role).kill()
    await_end(*family)
    slots.assert_destroyed(slot)


def is_renewed(slots, slot):
    """It has a process on standby, where the last run's would be stopped or gone."""
    children = [each for each in slots.forker(slot).children() if each.pid != slot]
    try:
        return [each.status() for each in children] == [psutil.STATUS_SLEEPING]
    except psutil.NoSuchProcess:
        return False


@on(*EVERY)
@pytest.mark.parametrize("role", ["guest", "forker"])
def test_a_slot_that_is_killed_during_a_run_gives_no_result(slots, role):
    def run_and_say_where(code):
        import pickle
        import sys

        def tell(_):
            pickle.dump((served[-1], None), sys.stdout.buffer)
            sys.stdout.flush()

        try:
            return hutch.run(code, backend=backend, on_stdout=tell)
        except hutch.BackendError as error:
            return error

    slots.kept_slot()
    slots.begin(run_and_say_where, f"import os\nif os.fork(): os.write(1, b'!')\n{SLEEP}")
    slot = slots.answer()
    forker = slots.forker(slot)
    family = [slot, forker.pid, *(each.pid for each in forker.children(recursive=True))]
    victim(slots, slot, role).kill()
    assert "ended from outside" in str(slots.answer())
    await_end(*family)
    slots.assert_destroyed(slot)


def test_a_killed_callers_slots_go_with_it(name):
    with Caller(name) as slots:
        slot = slots.kept_slot()
        eventually(lambda: is_renewed(slots, slot), "the slot was not renewed")
        workdir = slots.next_in(slot, "import os; print(os.getcwd(), end='')").stdout
        family = [each.pid for each in psutil.Process(slots.process.pid).children(recursive=True)]
        assert slot in family
    await_end(*family)
    if name == "landlock":
        eventually(lambda: not os.path.exists(workdir), "the slot's folder is still there")


# The pool


def set_in_pool(**constants):
    from hutch._launch.forked import slot_pool

    assert constants.keys() <= vars(slot_pool).keys()
    vars(slot_pool).update(constants)


def test_an_idle_slot_goes_away(native):
    with Caller("native") as slots:
        slots.call(set_in_pool, _IDLE_TIMEOUT=1)
        await_end(slots.kept_slot())
        assert_serves_exactly(slots, slots.run("print('next')"))


@on("native")
def test_a_slot_that_is_in_use_outlasts_sweeps(slots):
    def sweep_during(code):
        from hutch._launch.forked import slot_pool
        from hutch._runtime import event_loop

        def sweep(_):
            for step in (slot_pool._pool.value._sweep, slot_pool._pool.value._sweep, cancel.set):
                event_loop.loop().call_soon_threadsafe(step)

        cancel = threading.Event()
        hutch.run(code, backend=backend, cancel=cancel, on_stdout=sweep)
        return served[-1]

    slots.kept_slot()
    slot = slots.call(sweep_during, f"print(1, flush=True)\n{SLEEP}")
    assert_serves_exactly(slots, slots.next_in(slot, "print('next')"))


def test_only_so_many_slots_are_kept(native):
    with Caller("native") as slots:
        slots.call(set_in_pool, _MOST_KEPT=3, _IDLE_TIMEOUT=3600)
        kept = [slots.kept_slot(timeout=30 + number) for number in range(6)]
        await_end(*kept[:3])
        assert not has_ended(kept[-1])


@on(*EVERY)
def test_a_slot_does_not_grow(slots):
    def held():
        eventually(lambda: is_renewed(slots, slot), "the slot was not renewed")
        return [
            (each.num_fds(), own_mounts(each.pid), kib(each))
            for each in (psutil.Process(slot), slots.forker(slot))
        ]

    def own_mounts(pid):
        if os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt"):
            return 0  # the host's, which change as containers come and go
        return Path(f"/proc/{pid}/mountinfo").read_text().count("\n")

    def kib(process):
        usage = process.memory_info()
        return (usage.rss - usage.shared) // 1024

    if os.geteuid() != 0:
        pytest.skip("only root can count a slot's descriptors")
    code, options = "print(input()); open('out', 'w')", {"stdin": "x" * 999, "collect": "out"}
    slot = slots.kept_slot()
    slots.call(guests_of, 20, code, **options)
    before = held()
    assert slots.call(guests_of, 200, code, **options).count(slot) >= 50
    for (fds, mounts, size), earlier in zip(held(), before, strict=True):
        assert fds <= earlier[0] + (34 if slots.backend == "landlock" else 0)  # swept in batches
        assert mounts == earlier[1]
        assert size <= earlier[2] + 256


# A guest that is not hutch's own


def altered(folder, module, code):
    """Variables under which a caller imports a copy of hutch, with code added to one module."""
    shutil.copytree(hutch.__path__[0], folder / "hutch")
    with open(folder / "hutch" / module, "a") as file:
        file.write(code)
    return {"PYTHONPATH": str(folder)}


LIES = {
    "disk": """
def _renew(self):
    self._end_every_process()
Guest._renew = _renew
""",
    "process": """
def _renew(self, honest=Guest._renew):
    honest(self)
    if os.fork() == 0:
        select.select([], [], [], 60)
        os._exit(0)
Guest._renew = _renew
""",
}


@pytest.mark.parametrize("left", LIES)
def test_a_guest_that_only_says_it_has_renewed_is_destroyed(name, left, tmp_path):
    env = altered(tmp_path, "_guest/server/guest.py", LIES[left])
    with Caller(name, env=env) as slots:
        guests = slots.call(guests_of, 5, "open('left', 'x')")
        assert len(set(guests)) == 5
        await_end(*guests)


@pytest.mark.parametrize("error", ["ENOENT", "EPERM"])
def test_runs_work_where_a_slot_cannot_be_set_up(native, error, tmp_path):
    """The first is a kernel without CONFIG_CHECKPOINT_RESTORE."""
    refuse = f"""
def _refuse(self):
    import errno
    raise OSError(errno.{error}, "refused", "/proc/sys/kernel/ns_last_pid")
PidCounter.__init__ = _refuse
"""
    with Caller("native", env=altered(tmp_path, "_os/namespaces.py", refuse)) as slots:
        assert len(set(slots.call(guests_of, 4))) == 4
        assert printed(slots.run("import os; print(os.getppid())")) == 1


def test_runs_work_where_a_slot_cannot_be_inspected(name):
    def hide_proc():
        from hutch._launch.forked import inspection

        inspection.read = lambda path: open("/proc/self/absent")  # noqa: SIM115

    with Caller(name) as slots:
        slots.call(hide_proc)
        assert len(set(slots.call(guests_of, 4))) == 4


TRACING = {
    "a thread asks to be traced": """
        import ctypes, threading
        thread = threading.Thread(target=ctypes.CDLL(None).ptrace, args=(0, 0, 0, 0))
        thread.start()
        thread.join()
    """,
    "a child inherits the tracer": """
        import ctypes, os, platform, time
        libc, clone = ctypes.CDLL(None), {"x86_64": 56, "aarch64": 220}[platform.machine()]
        libc.ptrace(0, 0, 0, 0)
        if libc.syscall(clone, 0x2000 | 17, 0, 0, 0, 0) == 0:  # CLONE_PTRACE
            time.sleep(60)
        os._exit(0)
    """,
    "a child holds on to its parent": """
        import ctypes, os, time
        libc, parent, (readable, writable) = ctypes.CDLL(None), os.getpid(), os.pipe()
        libc.prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # for Yama
        if os.fork() == 0:
            libc.ptrace(0x4206, parent, 0, 0)  # PTRACE_SEIZE
            os.write(writable, b"!")
            _, status = os.waitpid(parent, 0x40000000)
            if os.WIFSTOPPED(status):
                libc.ptrace(7, parent, 0, os.WSTOPSIG(status))
                time.sleep(60)
            os._exit(0)
        os.read(readable, 1)
    """,
}


@on(*OWN)
@pytest.mark.parametrize("case", TRACING)
def test_tracing_keeps_neither_a_run_from_ending_nor_its_slot_from_serving(slots, case):
    slot = slots.kept_slot()
    eventually(lambda: is_renewed(slots, slot), "the slot was not renewed")
    assert slots.next_in(slot, TRACING[case]).status == "ok"
    eventually(lambda: is_renewed(slots, slot), "the slot was not renewed")
    assert_serves_exactly(slots, slots.next_in(slot, "print('next')"))


@pytest.mark.timeout(30)
def test_a_run_does_not_wait_for_a_slot_whose_renewal_is_stuck(native):
    def run_twice_with_the_forker_stopped():
        import signal

        def find_forker(_):
            with open(f"/proc/{served[-1]}/stat") as file:
                stopped.append(int(file.read().rpartition(")")[2].split()[1]))

        stopped = []
        hutch.run("", backend=backend)
        real = GuestConnection._renew  # noqa: F821

        def renew(connection):
            os.kill(stopped[0], signal.SIGSTOP)
            began.set()
            return real(connection)

        GuestConnection._renew, began = renew, threading.Event()  # noqa: F821
        hutch.run("print(1)", backend=backend, on_stdout=find_forker)
        began.wait()
        return hutch.run("print('next')", backend=backend).stdout, served[-1] != served[-2]

    with Caller("native") as slots:
        assert slots.call(run_twice_with_the_forker_stopped) == ("next\n", True)


def test_kept_slots_leave_the_caller_most_of_its_descriptors(native):
    def run_many_policies():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 4096))
        for number in range(60):
            hutch.run("", backend=backend, timeout=30 + number // 2).check()
        return len(os.listdir("/proc/self/fd"))

    with Caller("native") as slots:
        assert slots.call(run_many_policies) < 64


def test_a_connection_that_is_held_does_not_hold_those_of_later_runs(native):
    def count_connections():
        import gc

        start, held = GuestConnection.start, []  # noqa: F821
        hutch.run("", backend=backend)
        GuestConnection.start = lambda self, command: held.append(self) or start(self, command)  # noqa: F821
        hutch.run("", backend=backend)
        GuestConnection.start = start  # noqa: F821
        for _ in range(100):
            hutch.run("", backend=backend)
        gc.collect()
        return sum(type(each) is type(held[0]) for each in gc.get_objects())

    with Caller("native") as slots:
        assert slots.call(count_connections) < 15


def test_slots_that_a_burst_left_over_are_not_kept_in_use(native):
    def burst_and_trickle():
        async def burst():
            code = "import time; time.sleep(0.3)"
            await asyncio.gather(*(hutch.arun(code, backend=backend) for _ in range(10)))

        asyncio.run(burst())
        for _ in range(40):
            hutch.run("import time; time.sleep(0.02)", backend=backend)
        return len(set(served[:10])), len(set(served[-12:]))

    with Caller("native") as slots:
        in_burst, in_trickle = slots.call(burst_and_trickle)
        assert in_burst == 10 and in_trickle < 7


def test_runs_that_start_together_work_where_slots_turn_out_to_be_refused(native):
    def start_together():
        from hutch._launch.forked import inspection

        async def runs():
            return await asyncio.gather(*(hutch.arun("", backend=backend) for _ in range(8)))

        inspection.read = lambda path: open("/proc/self/absent")  # noqa: SIM115
        with hutch.Sandbox(backend=backend):  # so that no slot is tried first
            return [result.ok for result in asyncio.run(runs())]

    with Caller("native") as slots:
        assert slots.call(start_together) == [True] * 8
