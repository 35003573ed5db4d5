"""A helper process that is stopped holds up only the calls that need it."""

import asyncio
import signal
import threading

import psutil
import pytest
from support_needs import require_backend
from support_processes import stopped

import hutch
from hutch._backends.wasm import workers
from hutch._launch import local_launch
from hutch._launch.forked import forked_guest, spare_pool
from hutch._os import libc
from hutch._runtime import event_loop
from hutch.testing._expect import WAIT_TIMEOUT, eventually


def helpers_of(box):
    """Its broker and its template."""
    broker = psutil.Process(box._core._connection._launch._template._helpers.pid)
    return broker, min(broker.children(), key=lambda child: (child.create_time(), child.pid))


async def loop_answers():
    answered = threading.Event()
    event_loop.call_soon(answered.set)
    return await asyncio.to_thread(answered.wait, WAIT_TIMEOUT)


async def until(condition):
    await asyncio.to_thread(eventually, condition, "that never happened")


@pytest.fixture(params=["native", "landlock"])
def box(request):
    require_backend(request.param)
    with hutch.Sandbox(backend=request.param) as box:
        yield box


@pytest.fixture
def sends(monkeypatch):
    """The sockets on which a plan has begun to be sent. Each holds far less than a plan."""
    seen, fork = [], forked_guest.Template.fork
    monkeypatch.setattr(local_launch, "_SOCKET_BUFFER", 1)
    monkeypatch.setattr(
        forked_guest.Template, "fork", lambda *args, **options: seen.append(fork(*args, **options))
    )
    return seen


@pytest.fixture
def many_folders(tmp_path):
    folders = [tmp_path / f"{number}{'x' * 200}" for number in range(100)]
    for folder in folders:
        folder.mkdir()
    return folders


def test_a_start_that_waits_for_a_stopped_template_holds_up_nothing_else(box, sends, many_folders):
    async def main():
        options = {"backend": box.backend, "read": many_folders}
        with stopped(helpers_of(box)[1]):
            waiting = asyncio.create_task(hutch.arun("print(1)", **options))
            await until(lambda: sends)
            assert await loop_answers()
            assert box.exec("sleep 600", timeout=0.05).status == "timeout"
            assert not waiting.done()
        assert (await waiting).stdout == "1\n"

    asyncio.run(main())


def test_a_start_that_waits_for_a_stopped_template_can_be_cancelled(box, sends):
    async def main():
        with stopped(helpers_of(box)[1]):
            waiting = asyncio.create_task(hutch.arun("", **options))
            await until(lambda: any(each.busy for each in hutch.workspaces.list()) and sends)
            waiting.cancel()
            assert (await asyncio.wait([waiting], timeout=WAIT_TIMEOUT))[0]
            assert not any(each.busy for each in hutch.workspaces.list())
        assert (await hutch.arun("", **options)).ok

    options = {"backend": box.backend, "workspace": f"stopped-{box.backend}"}
    asyncio.run(main())


def test_a_start_that_waits_for_a_stopped_broker_can_be_cancelled(native, sends, tmp_path):
    async def main():
        with stopped(helpers_of(box)[0]):
            waiting = asyncio.create_task(hutch.arun("", read=[tmp_path / "a"]))
            await until(lambda: box._core._connection._launch._template._broker_lock.locked())
            waiting.cancel()
            assert (await asyncio.wait([waiting], timeout=WAIT_TIMEOUT))[0]
        after = await hutch.arun("import os; print(*os.listdir('/b'))", read={"/b": tmp_path / "b"})
        assert after.stdout == "in-b\n"  # and not the answer to the call that was cancelled

    for name in "ab":
        (tmp_path / name / f"in-{name}").mkdir(parents=True)
    with hutch.Sandbox() as box:
        asyncio.run(main())


def test_a_template_that_stays_stopped_is_replaced(box, monkeypatch, tmp_path, caplog):
    (broker, template), own = helpers_of(box), box._core._connection._launch
    for _ in range(3):  # which leaves slots of that template
        hutch.run("", backend=box.backend).check()
    with stopped(template):
        spare_key = spare_pool.SpareKey(
            own._template, own._sandbox_key._replace(warm=False), type(own)
        )
        event_loop.call_soon(spare_pool._refill, spare_key)  # spares that will wait for it in vain
        eventually(
            lambda: len(spare_pool._spares.value.get(spare_key, ())) == 2, "no spares were started"
        )
        with monkeypatch.context() as hasty, pytest.raises(hutch.BackendError, match="try again"):
            hasty.setattr(forked_guest, "_START_TIMEOUT", 0.2)
            hutch.run("", backend=box.backend, read=[tmp_path])
        assert "does not answer" in caplog.text
        assert hutch.run("", backend=box.backend, read=[tmp_path]).ok
        assert box.exec("true").ok
        box.close()
        eventually(lambda: not broker.is_running(), "the stopped template was never ended")
        assert all(spare_key.template.usable for spare_key in spare_pool._spares.value)


def test_a_stopped_guest_holds_up_nothing_else(native):
    async def main():
        async with hutch.AsyncSandbox() as box:
            guest = box._core._connection._launch._guest.fileno()
            libc.pidfd_send_signal(guest, signal.SIGSTOP)
            calls = [box.files.write("a", bytes(2**23)), box.run("#" * 2**22), box.usage()]
            waiting = asyncio.gather(*calls)
            assert (await hutch.arun("")).ok and not waiting.done()
            libc.pidfd_send_signal(guest, signal.SIGCONT)
            await waiting

    asyncio.run(main())


@pytest.fixture
def wasm_template(wasm):
    assert hutch.run("", "node", backend="wasm").ok
    return workers._idle.value[-1].template


def test_a_stopped_wasm_template_holds_up_nothing_else(wasm_template):
    async def main():
        with stopped(psutil.Process(wasm_template._process.pid)):
            for _ in range(2000):  # far more than its socket holds
                event_loop.call_soon(wasm_template.end, 2**32 - 1)
            runs = [hutch.arun("console.log(1)", "node", backend="wasm") for _ in range(idle + 1)]
            waiting = asyncio.gather(*runs)
            assert await loop_answers()
            await until(lambda: any(channel for _, channel in wasm_template._unsent.copy()))
        assert {result.stdout for result in await waiting} == {"1\n"}

    idle = len(workers._idle.value)
    asyncio.run(main())


def test_a_wasm_template_that_stays_stopped_is_replaced(wasm_template, monkeypatch):
    for worker in list(workers._idle.value):  # so that it is asked for a new one
        event_loop.call_soon(worker.kill)
    eventually(lambda: not workers._idle.value, "workers stay idle")
    monkeypatch.setattr(workers, "_TEMPLATE_TIMEOUT", 1)
    with stopped(psutil.Process(wasm_template._process.pid)):
        with pytest.raises(hutch.BackendError, match="try again"):
            hutch.run("", "node", backend="wasm")
        monkeypatch.undo()
        assert hutch.run("", "node", backend="wasm").ok
