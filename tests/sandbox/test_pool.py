import asyncio
import gc
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hutch
from hutch._backends.native.backend import Native
from hutch._os import libc

pytestmark = pytest.mark.usefixtures("native")


class Watched(Native):
    """The native backend, remembering what it opened, and failing when told to."""

    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken
        self.opened = []
        self.attempts = []
        self.most_alive = 0

    @property
    def alive(self):
        return sum(each.alive for each in self.opened)

    async def open(self, spec):
        self.attempts.append(time.monotonic())
        if self.broken:
            raise hutch.BackendError("out of order")
        self.opened.append(await super().open(spec))
        self.most_alive = max(self.most_alive, self.alive)
        return self.opened[-1]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_fills_and_refills_in_the_background():
    with hutch.Pool(size=3, files={"a": "seed"}, directories=iter(["d"])) as pool:
        until(lambda: pool.stats().ready == 3)
        for _ in range(4):
            with pool.sandbox() as box:
                assert box.exec("cat a; ls; touch mine").stdout == "seeda\nd\n"
                assert (pool.stats().in_use, box.metadata.pop("mine", None)) == (1, None)
                box.metadata["mine"] = 1
            assert box.closed
        until(lambda: pool.stats().ready == 3)
        stats = pool.stats()
        assert (stats.started, stats.acquired, stats.reused, stats.in_use) == (7, 4, 0, 0)


@pytest.mark.parametrize("reuse", [False, True])
def test_many_threads_never_have_more_than_size(reuse):
    def work(number):
        with pool.sandbox() as box:
            return box.exec(f"touch {number}; ls").stdout

    backend = Watched()
    with hutch.Pool(size=3, reuse=reuse, backend=backend) as pool, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(30))) == [f"{number}\n" for number in range(30)]
    assert (backend.most_alive, backend.alive) == (3, 0)


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_wait_runs_out(timeout):
    with hutch.Pool(size=1) as pool:
        with pool.sandbox(), pytest.raises(hutch.PoolTimeoutError, match=r"1 in use.*size=1"):
            pool.acquire(timeout=timeout)
        until(lambda: pool.stats().ready)
        assert pool.acquire(timeout=timeout).exec("true").ok
        assert (pool.stats().timeouts, pool.stats().waiting) == (1, 0)


def test_callers_are_served_in_order():
    order = []

    def work(number):
        with pool.sandbox():
            order.append(number)

    with ThreadPoolExecutor(5) as threads, hutch.Pool(size=1) as pool:
        with pool.sandbox():
            for number in range(5):
                threads.submit(work, number)
                until(lambda number=number: pool.stats().waiting == number + 1)
        work(5)
    assert order == list(range(6))


def test_a_failed_start_is_raised_to_each_waiter_and_the_pool_recovers():
    backend = Watched(broken=True)
    with hutch.Pool(size=1, backend=backend) as pool, ThreadPoolExecutor(4) as threads:
        for waiter in [threads.submit(pool.acquire) for _ in range(4)]:
            assert str(waiter.exception()) == "out of order"
        with pytest.raises(hutch.BackendError, match="out of order"):
            pool.acquire(timeout=0)
        backend.broken = False
        until(lambda: pool.stats().ready)
        assert pool.acquire().exec("true").ok


def test_failing_starts_are_tried_less_and_less_often():
    backend = Watched(broken=True)
    with hutch.Pool(size=1, backend=backend) as pool:
        until(lambda: pool.stats().failures >= 4)
    assert backend.attempts[3] - backend.attempts[0] >= 0.6


def test_unused_sandboxes_expire_and_come_back_on_demand():
    backend = Watched()
    with hutch.Pool(size=2, idle_timeout=0.2, backend=backend) as pool:
        with pool.sandbox() as held:
            until(lambda: len(backend.opened) >= 2 and backend.alive == 1)
            assert held.exec("true").ok
        until(lambda: not backend.alive and not pool.stats().starting)
        assert pool.acquire().exec("true").ok


def test_ttl_counts_from_the_hand_out():
    with hutch.Pool(size=1, ttl=2) as pool:
        until(lambda: pool.stats().ready)
        time.sleep(2.1)
        asked = time.monotonic()
        with pool.sandbox() as box:
            assert pool.stats().started == 1
            until(lambda: box.closed)
            assert time.monotonic() - asked >= 2
            assert pool.acquire(timeout=30)


@pytest.mark.parametrize("key", [None, "ann"])
def test_a_dead_sandbox_is_never_handed_out(key):
    backend = Watched()
    with hutch.Pool(size=1, backend=backend) as pool:
        for _ in range(3):
            pool.release(pool.acquire(key=key))
            until(lambda: key or pool.stats().ready)
            guest = backend.opened[-1]._launch._guest.fileno()
            libc.pidfd_send_signal(guest, signal.SIGKILL)
            with pool.sandbox(key=key) as box:
                assert box.exec("true").ok


def test_a_key_has_one_sandbox_that_its_holders_share():
    with hutch.Pool(size=2) as pool, ThreadPoolExecutor(6) as threads:
        boxes = list(threads.map(lambda _: pool.acquire(key=0), range(6)))
        assert len({box.id for box in boxes}) == 1
        boxes[0].files.write("a", "mine")
        for box in boxes:
            pool.release(box)
        with pool.sandbox(key=1) as other:
            assert not other.files.exists("a")
        for key in (2, None):
            with pytest.raises(hutch.PoolTimeoutError, match="2 kept for their keys"):
                pool.acquire(key=key, timeout=0.05)
        with pool.sandbox(key=0, timeout=0) as box:
            assert box.files.read_text("a") == "mine"


def test_a_keyed_sandbox_idles_out_only_with_no_holder_and_no_command():
    with hutch.Pool(size=1, idle_timeout=0.1, reuse=True) as pool:
        with pool.sandbox(key="ann") as box:
            pool.release(pool.acquire(key="ann"))
            time.sleep(0.3)
            server = box.spawn("touch a; cat")
        time.sleep(0.3)
        assert not box.closed
        server.kill()
        with pool.sandbox(key="bob") as other:
            assert box.closed and not other.files.exists("a")
        assert pool.stats().reused == 0


@pytest.mark.parametrize("key", [None, "ann"])
def test_a_corrupted_sandbox_is_replaced(key):
    with hutch.Pool(size=1, reuse=True) as pool:
        with pool.sandbox(key=key) as box:
            pool.release(box, corrupted=True)
        other = pool.acquire(key=key)  # kept, or its finaliser would release it for reuse
        assert other.id != box.id
        assert (pool.stats().started, pool.stats().reused) == (2, 0)


@pytest.mark.parametrize("disk", ["16m", "300m"])
def test_reuse_ends_processes_and_puts_the_files_back(disk):
    with hutch.Pool(size=1, reuse=True, files={"a": "seed"}, disk=disk) as pool:
        for _ in range(3):
            with pool.sandbox() as box:
                assert box.exec("cat a; ls -A; cat ~/c ${TMPDIR:-/tmp}/d").stdout == "seeda\n"
                assert box.usage().processes == 0
                box.exec("echo x | tee a .b ~/c ${TMPDIR:-/tmp}/d; mkdir -p e/f; chmod 0 e").check()
                box.exec("setsid sleep 100 >/dev/null 2>&1 &")
                server = box.spawn("sleep 100")
            assert not server.wait().ok
        assert (pool.stats().started, pool.stats().reused) == (1, 3)


def test_a_released_handle_does_not_reach_the_next_user():
    with hutch.Pool(size=1, reuse=True) as pool:
        with pool.sandbox() as old:
            files, server = old.files, old.spawn("cat")
        with pool.sandbox() as box:
            theirs = box.spawn("cat")
            for use in (lambda: old.exec("true"), files.list, old.usage):
                with pytest.raises(hutch.SandboxClosedError, match="released to its pool"):
                    use()
            server.kill()
            old.close()
            theirs.write("alive")
            assert (theirs.read(), pool.stats().reused) == ("alive", 1)
            assert box.id != old.id


def test_next_user_inherits_no_interpreter():
    with hutch.Pool(1, reuse=True, backend="native") as pool:
        with pool.sandbox() as box:
            (earlier := box.interpreter()).run("secret = 1").check()
        with pool.sandbox() as box:
            cell = box.interpreter().run("'secret' in globals()")
            assert (cell.value, cell.state_lost) == ("False", False)
            with pytest.raises(hutch.SandboxClosedError, match="released"):
                earlier.run("1")
        assert pool.stats().reused >= 1


def test_a_sandbox_whose_last_user_is_still_at_it_is_not_reused():
    with hutch.Pool(size=1, reuse=True) as pool:
        with pool.sandbox() as box:
            box.files.write("a", bytes(2**23))
            pieces = box.files.iter_bytes("a")
            next(pieces)
        assert pool.acquire().files.list() == []
        assert pool.stats().reused == 0


def test_a_sandbox_that_cannot_be_reset_is_replaced(tmp_path):
    (seed := tmp_path / "seed").touch()
    with hutch.Pool(size=1, reuse=True, files={"a": seed}) as pool:
        with pool.sandbox():
            seed.unlink()
        seed.touch()
        until(lambda: pool.stats().ready)
        assert (pool.stats().started, pool.stats().reused) == (2, 0)


def test_a_wrong_release_is_refused_and_harms_no_holder():
    with hutch.Pool(size=1) as pool, hutch.Pool(size=1) as other:
        first, second = pool.acquire(key="ann"), pool.acquire(key="ann")
        pool.release(first)
        with pytest.raises(hutch.PolicyError, match="released already"):
            pool.release(first, corrupted=True)
        for stranger in (other.acquire(), hutch.Sandbox(), None, []):
            with pytest.raises(hutch.PolicyError, match="not from this pool"):
                pool.release(stranger)
        assert second.exec("true").ok


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"size": 0}, "size=0"),
        ({"size": True}, "size=True"),
        ({"size": "2"}, "size='2'"),
        ({"reuse": "no"}, "reuse='no'"),
        ({"idle_timeout": -1}, "idle_timeout=-1"),
        ({"ttl": "soon"}, "ttl='soon'"),
        ({"memory": "lots"}, "memory"),
        ({"szie": 2}, "did you mean 'size'"),
        ({"backend": "natve"}, "did you mean 'native'"),
        ({"workspace": "notes"}, "workspace=.*size=1"),
        ({"id": "one", "size": 2}, "id=.*size=1"),
        ({"workspace": "notes", "size": 1, "reuse": True}, "would clear"),
    ],
)
def test_bad_options_are_refused_at_construction(options, problem):
    with pytest.raises(hutch.PolicyError, match=problem):
        hutch.Pool(**options)


@pytest.mark.parametrize("options", [{"key": []}, {"timeout": -1}, {"timeout": "1"}])
def test_bad_arguments_to_acquire_are_refused(options):
    with pytest.raises(hutch.PolicyError, match=next(iter(options))):
        hutch.Pool().acquire(**options)


def test_a_pool_of_one_passes_a_workspace_on(tmp_path, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path))
    for _ in range(2):
        with hutch.Pool(size=1, workspace="notes") as pool:
            for _ in range(2):
                with pool.sandbox() as box:
                    seen = box.exec("printf x >> a; cat a").stdout
    assert seen == "xxxx"


def test_closing_ends_every_sandbox_and_every_wait():
    with ThreadPoolExecutor() as threads:
        with hutch.Pool(size=1) as pool:
            box = pool.acquire()
            waiter = threads.submit(pool.acquire)
            until(lambda: pool.stats().waiting)
        assert isinstance(waiter.exception(), hutch.SandboxClosedError)
    assert box.closed and pool.closed
    pool.release(box)
    pool.close()
    with pytest.raises(hutch.SandboxClosedError, match="pool is closed"):
        pool.acquire()


def test_a_closed_or_forgotten_sandbox_frees_its_place():
    with hutch.Pool(size=1) as pool:
        with pool.acquire() as box:
            pass
        pool.acquire(timeout=30)
        assert pool.acquire(timeout=30).id != box.id


def test_a_forgotten_pool_closes_once_its_sandboxes_are_forgotten_too():
    backend = Watched()
    box = hutch.Pool(size=2, backend=backend).acquire()
    until(lambda: backend.alive == 2)
    gc.collect()
    assert box.exec("true").ok
    del box
    until(lambda: backend.alive == 0)


def test_ctrl_c_while_waiting_leaks_no_place():
    def interrupt():
        until(lambda: pool.stats().waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with hutch.Pool(size=1) as pool, ThreadPoolExecutor() as threads:
        with pool.sandbox(), pytest.raises(KeyboardInterrupt):
            threads.submit(interrupt)
            pool.acquire()
        assert pool.acquire(timeout=30).exec("true").ok


@pytest.mark.parametrize("reuse", [False, True])
def test_cancelling_at_any_moment_leaks_no_place(reuse):
    async def work(pool):
        async with pool.sandbox() as box:
            await box.exec(["true"])

    async def main():
        async with hutch.AsyncPool(size=2, reuse=reuse) as pool:
            kept = []  # so that no finaliser makes up for a leak
            for step in range(60):
                kept.append(asyncio.create_task(work(pool)))
                await asyncio.sleep(step / 4000)
                kept[-1].cancel()
            for outcome in await asyncio.gather(*kept, return_exceptions=True):
                assert isinstance(outcome, asyncio.CancelledError | None)
            for box in [await pool.acquire(timeout=30) for _ in range(2)]:
                assert (await box.exec("true")).ok
            assert (await pool.stats()).waiting == 0

    asyncio.run(main())


def test_a_key_whose_first_caller_was_cancelled_keeps_no_sandbox():
    async def main():
        async def cancel_at_the_last_moment(event):
            if not task.done():
                task.cancel()

        async def first_caller():
            # A task that cancels itself notices at its next pause, which may be after acquire.
            await pool.release(await pool.acquire(key="ann"), corrupted=True)

        async with hutch.AsyncPool(size=1, on_event=cancel_at_the_last_moment) as pool:
            task = asyncio.create_task(first_caller())
            await asyncio.wait([task])
            assert task.cancelled()
            assert await pool.acquire(key="bob", timeout=30)

    asyncio.run(main())


@pytest.mark.parametrize("reuse", [False, True])
def test_events_tell_of_each_users_time_and_not_of_spares(reuse):
    events = []
    with hutch.Pool(size=3, reuse=reuse, on_event=events.append) as pool:
        for _ in range(2):
            with pool.sandbox() as box:
                pass
    assert [event.kind for event in events] == ["sandbox.created", "sandbox.closed"] * 2
    assert (events[-1].sandbox_id, events[-1].reason) == (box.id, "released")


def test_a_forked_child_gets_sandboxes_of_its_own():
    code = """if True:
        import hutch, os, sys
        with hutch.Pool(size=1) as pool, pool.sandbox(key="ann") as box:
            box.exec("touch parents")
            if os.fork() == 0:
                with pool.sandbox(key="ann", timeout=30) as own:
                    print(box.closed, own.files.list())
                sys.exit()
            print(os.wait()[1], box.exec("ls").stdout)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "[]", "0", "parents"], done.stderr
