"""A call that is interrupted leaves nothing behind, however late the interruption comes."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import support_cancel
from support_cancel import assert_cancelling_frees_the_workspace, cancel_at_each_stage, is_busy
from support_needs import require_backend

import hutch
from hutch._runtime import sync_bridge
from hutch.testing._expect import WAIT_TIMEOUT, eventually

pytestmark = pytest.mark.usefixtures("native")

SERVER = "import socket, time; kept = socket.create_server(('127.0.0.1', 8000)); time.sleep(600)"


@pytest.fixture
def finished(monkeypatch):
    """Functions to call, one each time that work for a caller ends, before the caller is told."""
    queued, finish = [], sync_bridge._BridgedCall._finish

    def spy(errand, *args):
        if queued:
            queued.pop(0)()
        finish(errand, *args)

    monkeypatch.setattr(sync_bridge._BridgedCall, "_finish", spy)
    return queued


@pytest.fixture(params=["cancel", "ctrl-c"])
def late(request, finished):
    """Has `hutch`'s classes of one kind, and interrupts a call whose work has just succeeded."""

    class Cancelling:
        Sandbox, Pool = hutch.AsyncSandbox, hutch.AsyncPool

        def call(self, function, *args):
            return runner.run(function(*args))

        def enter(self, manager):
            self.interrupt(manager.__aenter__)

        def interrupt(self, function, *args):
            loop = runner.get_loop()
            task = loop.create_task(function(*args))

            async def cancel():
                task.cancel()

            finished.append(lambda: asyncio.run_coroutine_threadsafe(cancel(), loop).result())
            with pytest.raises(asyncio.CancelledError):
                loop.run_until_complete(task)

    class Interrupting:
        Sandbox, Pool = hutch.Sandbox, hutch.Pool

        def call(self, function, *args):
            return function(*args)

        def enter(self, manager):
            self.interrupt(manager.__enter__)

        def interrupt(self, function, *args):
            caller = threading.get_ident()
            finished.append(lambda: signal.pthread_kill(caller, signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                function(*args)

    with asyncio.Runner() as runner:
        yield Cancelling() if request.param == "cancel" else Interrupting()


@pytest.fixture
def events():
    return []


@pytest.fixture
def box(late, events):
    box = late.Sandbox(on_event=events.append)
    late.call(box.start)
    yield box
    late.call(box.close)


def kinds(events):
    return [event.kind for event in events]


def test_a_fork_that_nobody_gets_is_closed(late, box, events):
    late.interrupt(box.fork)
    assert kinds(events) == ["sandbox.created", "sandbox.created", "sandbox.closed"]
    assert not box.closed


def test_a_process_that_nobody_gets_is_ended(late, box):
    late.interrupt(box.spawn, "sleep 600")
    assert late.call(box.usage).processes == 0


def test_a_shell_that_nobody_gets_is_closed(late, box):
    late.interrupt(box.shell)
    assert late.call(box.usage).processes == 0


def test_a_shells_command_whose_start_is_interrupted_is_ended(late, box):
    shell = late.call(box.shell)
    late.interrupt(shell.start, "sleep 600")
    eventually(lambda: late.call(box.usage).processes == 1, "more than bash is left")
    assert late.call(shell.run, "true").ok


def test_an_interpreter_that_nobody_gets_has_no_process(late, box):
    late.interrupt(box.interpreter)
    assert late.call(box.usage).processes == 0


def listening_ports():
    own = set()
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(fd))
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_a_port_is_exposed_only_if_somebody_has_its_url(late, box):
    late.call(box.spawn, ["python", "-c", SERVER])
    before = listening_ports()
    late.interrupt(box.expose, 8000)
    assert listening_ports() == before

    url = late.call(box.expose, 8000)
    late.interrupt(box.expose, 8000)
    socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))).close()


def test_a_pool_takes_back_a_sandbox_that_nobody_gets(late):
    pool = late.Pool(size=1)
    late.interrupt(pool.acquire)
    assert late.call(pool.stats).in_use == 0
    late.call(pool.close)


def test_a_pool_whose_block_is_never_entered_is_closed(late):
    late.enter(pool := late.Pool(size=1))
    assert pool.closed


def test_a_start_that_is_interrupted_as_it_ends_is_undone(late, events):
    box = late.Sandbox(workspace="late", on_event=events.append, files={"seed": "kept"})
    late.interrupt(box.start)
    assert not is_busy("late")
    late.enter(box)
    assert not is_busy("late")
    assert kinds(events) == ["sandbox.created", "sandbox.closed"] * 2

    assert late.call(box.exec, "cat seed").stdout == "kept"
    late.call(box.close)


def test_an_interrupted_start_leaves_a_used_sandbox_alone(late):
    box = late.Sandbox()
    late.call(box.exec, "echo kept > file")
    late.interrupt(box.start)
    assert late.call(box.exec, "cat file").stdout == "kept\n"
    late.call(box.close)


def test_a_start_that_is_cancelled_in_its_hook_is_undone():
    async def main():
        async def hook(event):
            if isinstance(event, hutch.SandboxCreated):
                await asyncio.sleep(WAIT_TIMEOUT * starting.cancel())

        box = hutch.AsyncSandbox(workspace="hooked", on_event=hook)
        await asyncio.wait([starting := asyncio.create_task(box.start())])
        assert starting.cancelled() and not is_busy("hooked")

    asyncio.run(main())


@pytest.mark.parametrize(
    ("backend", "tries"), [("native", 30), ("landlock", 30), ("bubblewrap", 8)]
)
def test_a_workspace_is_free_as_soon_as_its_sandbox_is_cancelled(backend, tries):
    require_backend(backend)
    assert_cancelling_frees_the_workspace(f"cancelled-{backend}", backend, tries)


def test_an_ordinary_users_workspace_is_free_as_soon_as_its_sandbox_is_cancelled(ordinary_user):
    program = Path(support_cancel.__file__).read_text()
    for backend in ("native", "landlock"):
        program += f"assert_cancelling_frees_the_workspace('w', {backend!r}, 20)\n"
    done = ordinary_user.run("-c", program)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_workspace_is_free_as_soon_as_its_run_is_cancelled():
    async def check():
        assert not is_busy("run")

    asyncio.run(cancel_at_each_stage(lambda: hutch.arun("", workspace="run"), check, tries=30))


@pytest.mark.parametrize("how", ["spawn", "shell"])
def test_no_process_is_left_as_soon_as_its_start_is_cancelled(how):
    async def main():
        async def begin():
            opened.append(await (box.shell() if how == "shell" else box.spawn("exec sleep 600")))

        async def check():
            while opened:
                await (opened.pop().close() if how == "shell" else opened.pop().kill())
            assert (await box.usage()).processes == 0

        async with hutch.AsyncSandbox() as box:
            await cancel_at_each_stage(begin, check, tries=30)

    opened = []
    asyncio.run(main())


@pytest.mark.parametrize("run", [hutch.run, lambda code, **more: [*hutch.run_many([code], **more)]])
def test_a_ctrl_c_that_does_not_wake_the_caller_still_interrupts_it(run):
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])  # in its own thread
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(timer.cancel)
        timer.start()
        run("import time; time.sleep(600)", timeout=2 * WAIT_TIMEOUT)
    assert time.monotonic() - began < 2 * WAIT_TIMEOUT
