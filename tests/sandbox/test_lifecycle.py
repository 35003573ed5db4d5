import asyncio
import functools
import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import hutch
from hutch._backends.native.backend import Native
from hutch._os import libc
from hutch._runtime import event_loop, sync_bridge

pytestmark = pytest.mark.usefixtures("native")


class Gated(Native):
    """The native backend, which waits at a gate and remembers what it opened."""

    def __init__(self, *, shut=False):
        super().__init__()
        self.reached, self.gate = threading.Event(), threading.Event()
        self.opened = []
        if not shut:
            self.gate.set()

    async def open(self, spec):
        self.reached.set()
        while not self.gate.is_set():
            await asyncio.sleep(0.01)
        self.opened.append(await super().open(spec))
        return self.opened[-1]


class Ending:
    def __init__(self):
        self.reasons = SimpleQueue()

    def __call__(self, event):
        if isinstance(event, hutch.SandboxClosed):
            self.reasons.put(event.reason)

    def wait(self):
        return self.reasons.get(timeout=30)


def test_it_has_what_it_was_made_with(monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "1")
    metadata = {"user": "ann"}
    options = {"workdir": "/app/x", "directories": ["a/b"], "env": {"MODE": "$x y"}}
    with hutch.Sandbox(id="one", metadata=metadata, **options) as box:
        metadata.clear()
        assert (box.id, box.metadata, box.workdir) == ("one", {"user": "ann"}, "/app/x")
        assert box.exec('pwd; ls a; echo "$MODE$OF_THE_HOST"').stdout == "/app/x\nb\n$x y\n"
    assert hutch.Sandbox().id != hutch.Sandbox().id


@pytest.mark.parametrize(
    "options",
    [{"id": 1}, {"metadata": []}, {"ttl": 0}, {"idle_timeout": "1m"}, {"on_event": "print"}],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(hutch.PolicyError, match=f"{next(iter(options))}="):
        hutch.Sandbox(**options)


def test_many_threads_start_it_once_and_find_it_seeded():
    backend = Gated()
    box = hutch.Sandbox(backend=backend, files={f"f{number}": "x" for number in range(300)})
    assert box.backend is None
    with ThreadPoolExecutor(8) as threads:
        counts = set(threads.map(lambda _: box.exec("ls | wc -l").stdout, range(8)))
    box.close()
    assert (counts, len(backend.opened)) == ({"300\n"}, 1)


def test_a_failed_start_leaves_nothing_and_can_be_tried_again(tmp_path):
    (seed := tmp_path / "seed").touch()
    backend = Gated()
    box = hutch.Sandbox(backend=backend, files={"a": seed})
    seed.unlink()
    with pytest.raises(hutch.PolicyError, match="cannot seed"):
        box.start()
    assert not backend.opened[0].alive
    seed.touch()
    with box:
        assert box.files.exists("a")


def test_ttl_counts_from_the_start_and_ends_a_running_command():
    ending = Ending()
    box = hutch.Sandbox(ttl=0.3, on_event=ending)
    time.sleep(0.4)
    assert not box.closed
    with pytest.raises(hutch.SandboxClosedError, match="ttl"):
        box.exec("sleep 100")
    assert (ending.wait(), box.closed) == ("ttl", True)


def test_a_running_or_spawned_command_is_not_idle():
    ending = Ending()
    box = hutch.Sandbox(idle_timeout=0.3, on_event=ending)
    server = box.spawn("cat")
    time.sleep(0.6)
    assert box.exec("sleep 0.6", on_stdout=print).ok
    assert box.exec("echo; sleep 0.6", on_stdout=lambda _: server.kill()).ok
    assert ending.wait() == "idle_timeout"
    with pytest.raises(hutch.SandboxClosedError, match="idle_timeout"):
        box.exec("true")


def test_watching_its_usage_does_not_keep_it_alive():
    box = hutch.Sandbox(idle_timeout=0.5)
    with pytest.raises(hutch.SandboxClosedError, match="idle_timeout"):
        for _ in range(1000):
            box.usage()
            time.sleep(0.02)


def test_every_close_returns_only_when_its_processes_are_gone(tmp_path):
    def close(_):
        box.close()
        return os.read(fifo, 1)  # raises while a writer lives

    os.mkfifo(tmp_path / "fifo")
    fifo = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    ending = Ending()
    box = hutch.Sandbox(project=tmp_path, on_event=ending)
    assert box.spawn("exec 3>fifo; echo open; setsid sleep 100").read() == "open\n"
    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(close, range(6))) == {b""}
    os.close(fifo)
    box.close()
    assert (ending.wait(), ending.reasons.empty()) == ("closed", True)


@pytest.mark.parametrize("started", [False, True])
def test_a_closed_sandbox_refuses_everything(started):
    box = hutch.Sandbox(id="one")
    if started:
        box.start()
    box.close()
    for use in (
        box.start,
        box.usage,
        box.files.list,
        lambda: box.exec("true"),
        lambda: box.run("pass"),
        lambda: box.spawn("true"),
        lambda: next(box.stream("true")),
        lambda: box.files.write("a", ""),
    ):
        with pytest.raises(hutch.SandboxClosedError, match="'one' is closed"):
            use()


def test_closing_during_the_start_undoes_it():
    backend, events = Gated(shut=True), []
    box = hutch.Sandbox(backend=backend, on_event=events.append)
    with ThreadPoolExecutor() as threads:
        command = threads.submit(box.exec, "true")
        backend.reached.wait()
        closing = threads.submit(box.close)
        while not box.closed:
            time.sleep(0.01)
        backend.gate.set()
        closing.result()
        assert not backend.opened[0].alive
        assert isinstance(command.exception(), hutch.SandboxClosedError)
    assert events == []


def test_closing_ends_a_write_whose_source_has_stalled():
    reading, resumed = threading.Event(), threading.Event()

    class Stalled:
        def read(self, size):
            reading.set()
            resumed.wait()
            return b""

    with ThreadPoolExecutor() as threads:
        try:
            with hutch.Sandbox() as box:
                writing = threads.submit(box.files.write, "log", Stalled())
                reading.wait()
            assert isinstance(writing.exception(30), hutch.SandboxClosedError)
        finally:
            resumed.set()


def test_a_cancelled_close_goes_on_to_its_end():
    async def main():
        box = hutch.AsyncSandbox(backend=backend, on_event=ending)
        await box.start()
        closing = asyncio.create_task(box.close())
        await asyncio.sleep(0)
        closing.cancel()
        assert await asyncio.to_thread(ending.wait) == "closed"
        assert not backend.opened[0].alive

    backend, ending = Gated(), Ending()
    asyncio.run(main())


def test_a_close_that_is_cancelled_with_its_event_on_the_way_still_reports_it_once(monkeypatch):
    posted, in_caller = threading.Event(), sync_bridge.in_caller

    async def watched(hook, event, **options):
        if isinstance(event, hutch.SandboxClosed) and not posted.is_set():
            posted.set()
            await asyncio.Future()  # as if the caller had not yet read its mailbox
        await in_caller(hook, event, **options)

    async def main():
        box = hutch.AsyncSandbox(on_event=ending)
        await box.start()
        closing = asyncio.create_task(box.close())
        await asyncio.to_thread(posted.wait)
        closing.cancel()
        assert await asyncio.to_thread(ending.wait) == "closed"

    monkeypatch.setattr(sync_bridge, "in_caller", watched)
    ending = Ending()
    asyncio.run(main())
    assert ending.reasons.empty()


def test_closing_during_a_command_ends_it():
    running = threading.Event()
    with ThreadPoolExecutor() as threads, hutch.Sandbox() as box:
        server = box.spawn("sleep 100")
        command = threads.submit(box.exec, "echo; sleep 100", on_stdout=lambda _: running.set())
        running.wait()
    assert isinstance(command.exception(), hutch.SandboxClosedError)
    with pytest.raises(hutch.SandboxClosedError):
        server.wait()


def test_a_sandbox_ended_from_outside_is_lost():
    backend, ending = Gated(), Ending()
    with hutch.Sandbox(backend=backend, on_event=ending) as box:
        libc.pidfd_send_signal(backend.opened[0]._launch._guest.fileno(), signal.SIGKILL)
        while not box.closed:
            time.sleep(0.01)
    assert ending.wait() == "lost"


def test_a_half_read_file_that_another_thread_collects_closes_quietly(monkeypatch, request):
    complaints = []
    monkeypatch.setattr(sys, "unraisablehook", lambda each: complaints.append(each.exc_value))
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    with hutch.Sandbox(files={"a": bytes(2**22)}) as box, ThreadPoolExecutor(1) as other:
        gc.collect()
        gc.freeze()  # or each collection walks all that the test run has imported
        request.addfinalizer(gc.unfreeze)
        complaints.clear()
        sys.setswitchinterval(1e-6)
        for _ in range(300):
            cycle = [box.files.iter_bytes("a")]
            cycle.append(cycle)
            next(cycle[0])
            del cycle
            other.submit(gc.collect).result()
    assert complaints == []


def test_a_forgotten_sandbox_closes_once_nothing_of_it_is_held():
    ending = Ending()
    server = hutch.Sandbox(on_event=ending).spawn("cat")
    gc.collect()
    server.write("alive")
    assert server.read() == "alive"
    del server
    gc.collect()
    assert ending.wait() == "closed"


@pytest.mark.parametrize(
    "begin",
    [lambda box: box.stream("echo; cat /dev/zero"), lambda box: hutch.run_many(["1", "2"])],
    ids=["stream", "batch"],
)
def test_an_iterator_can_be_collected_on_a_thread_that_the_loop_waits_for(begin):
    with hutch.Sandbox() as box:
        forgotten, stuck = [begin(box)], SimpleQueue()
        next(forgotten[0])

        def collect_on_a_new_thread():
            thread = threading.Thread(target=forgotten.clear)
            thread.start()
            thread.join(20)
            stuck.put(thread.is_alive())

        event_loop.call_soon(collect_on_a_new_thread)
        assert not stuck.get()


def test_a_policy_file_that_is_slow_to_read_holds_up_no_other_run(tmp_path):
    os.mkfifo(pipe := tmp_path / "policy.toml")
    with ThreadPoolExecutor(2) as threads:
        slow = threads.submit(hutch.run, "print(1)", policy=pipe)
        with open(pipe, "w") as file:  # which returns once the reader has opened it
            assert threads.submit(hutch.run, "print(2)").result(30).stdout == "2\n"
            file.write("timeout = 20\n")
        assert slow.result().stdout == "1\n"


@pytest.mark.usefixtures("native")
def test_a_guest_does_not_grow_with_each_command():
    with hutch.Sandbox(backend="native") as box:

        def kibibytes_after(commands):
            for _ in range(commands):
                box.exec(["true"])
            return int(box.exec("grep RssAnon /proc/1/status").stdout.split()[1])

        before = kibibytes_after(100)
        assert kibibytes_after(300) - before < 1000
