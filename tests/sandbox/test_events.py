import asyncio
import contextlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import hutch

pytestmark = pytest.mark.usefixtures("native")

MIB = 2**20
BURN = "import time\nwhile time.process_time() < {}: pass\n"


def of_type(events, kind):
    return [event for event in events if isinstance(event, kind)]


def test_a_sandboxs_life_is_told_in_order():
    events, before = [], time.time()
    with hutch.Sandbox(id="one", on_event=events.append, max_output=1024) as box:
        box.files.write("a/b", "four")
        first = box.exec(["cat", "a/b"])
        box.exec("seq 1000")
    assert [event.kind for event in events] == [
        "sandbox.created",
        "file.written",
        *("command.started", "command.finished"),
        *("command.started", "limit.warning", "limit.reached", "command.finished"),
        "sandbox.closed",
    ]
    created, written, started, finished, *second, closed = events
    assert (created.backend, closed.reason) == ("native", "closed")
    assert (written.path, written.size) == ("a/b", 4)
    assert (started.command, finished.result) == (("cat", "a/b"), first)
    assert (started.command_id, finished.command_id) == (1, 1)
    assert {event.command_id for event in second} == {2}
    assert all(event.sandbox_id == "one" and before <= event.time for event in events)


@pytest.mark.parametrize(
    ("limit", "maximum", "code"),
    [
        ("memory", 128 * MIB, f"held = b'x' * {106 * MIB}"),
        ("cpu_time", 2, BURN.format(1.65)),
        ("disk", 10 * MIB, f"open('a', 'wb').write(bytes({9 * MIB}))"),
        (
            "processes",
            10,
            "import subprocess\nfor _ in range(8): subprocess.Popen(['sleep', '60'])",
        ),
        ("max_output", 2000, "print('x' * 1700, flush=True)"),
    ],
)
def test_passing_four_fifths_of_a_limit_is_warned_of_once_while_it_runs(limit, maximum, code):
    events = SimpleQueue()
    with hutch.Sandbox(on_event=events.put, **{limit: maximum}) as box:
        process = box.spawn(["python", "-c", f"{code}\ninput()"])
        while not isinstance(warning := events.get(timeout=60), hutch.LimitWarning):
            pass
        process.write("\n")
        assert process.wait().ok
    assert (warning.limit, warning.maximum) == (limit, maximum)
    assert 0.8 * maximum <= warning.current <= maximum
    assert [events.get().kind for _ in range(2)] == ["command.finished", "sandbox.closed"]


@pytest.mark.parametrize("disk", [10 * MIB, 257 * MIB])
def test_a_quick_command_that_nearly_fills_the_disk_is_warned_of(disk):
    events = []
    # A file that was just written can count as memory too, until the kernel updates its figures.
    with hutch.Sandbox(on_event=events.append, disk=disk, memory="1g") as box:
        box.run(f"import os; os.posix_fallocate(os.open('a', 65), 0, {disk * 9 // 10})").check()
    assert [each.limit for each in of_type(events, hutch.LimitWarning)] == ["disk"]


def test_modest_use_is_not_warned_of():
    events = []
    limits = {"disk": "10m", "processes": 10, "max_output": 2000, "cpu_time": 20}
    with hutch.Sandbox(on_event=events.append, **limits) as box:
        box.exec("head -c 7M /dev/zero > a; head -c 1500 a; sleep 0.2 & sleep 0.2; wait").check()
    assert len(events) == 4


@pytest.mark.parametrize(
    ("limit", "value", "status", "code"),
    [
        ("timeout", 0.2, "timeout", "import time; time.sleep(60)"),
        ("cpu_time", 0.2, "cpu_limit", BURN.format(10)),
        ("memory", "32m", "memory_limit", f"b'x' * {200 * MIB}"),
        ("disk", "4m", "disk_limit", f"open('a', 'wb').write(bytes({8 * MIB}))"),
        (
            "processes",
            5,
            "process_limit",
            "import subprocess\nfor _ in range(20): subprocess.Popen(['sleep', '60'])",
        ),
        ("max_output", 1024, "ok", "print('x' * 5000)"),
    ],
)
def test_a_limit_that_is_reached_is_told_after_its_warning(limit, value, status, code):
    events = []
    with hutch.Sandbox(on_event=events.append, **{limit: value}) as box:
        box.run(code)
    *_, reached, finished, _ = events
    assert (reached.limit, reached.status, finished.result.status) == (limit, status, status)
    warned = [each.limit for each in of_type(events[:-3], hutch.LimitWarning)]
    assert warned == ([] if limit == "timeout" else [limit])


def test_usage_is_live():
    with hutch.Sandbox() as box:
        assert box.usage().processes == 0
        box.files.write("a", bytes(5 * MIB))
        code = f"held = b'x' * {40 * MIB}\n{BURN.format(0.2)}print(flush=True); input()"
        process = box.spawn(["python", "-c", code])
        process.read()
        during = box.usage()
        process.kill()
        after = box.usage()
    assert (during.processes, after.processes) == (1, 0)
    assert 5 * MIB <= during.disk < 6 * MIB
    assert during.memory >= 40 * MIB > after.memory
    assert after.cpu_time >= 0.15


def test_a_hook_that_raises_is_logged_and_harms_nothing(caplog):
    with hutch.Sandbox(on_event=lambda _: 1 / 0) as box:
        assert box.exec("true").ok and box.spawn("true").wait().ok
    failures = [each.message for each in caplog.records if each.levelno == logging.ERROR]
    assert len(failures) == 6
    assert all("ZeroDivisionError" in each and "1 / 0" in each for each in failures)


def test_a_hook_that_blocks_holds_up_neither_other_calls_nor_limits():
    blocked, go_on = threading.Event(), threading.Event()

    def hook(event):
        if getattr(event, "command", None) == "sleep 3; touch late":
            blocked.set()
            go_on.wait()

    with ThreadPoolExecutor() as threads, hutch.Sandbox(on_event=hook) as box:
        command = threads.submit(box.exec, "sleep 3; touch late", timeout=0.1)
        blocked.wait()
        try:
            assert box.exec("sleep 3.2; ls").stdout == ""
        finally:
            go_on.set()
        assert command.result().timed_out


def test_usage_counts_the_codes_processes_though_it_has_killed_all_others():
    if "cpus" not in hutch.run("", backend="native").enforced:
        pytest.skip("with no cgroup, a command ends when it kills its subreaper")
    with hutch.Sandbox(backend="native", cpus=1) as box:
        process = box.spawn("read line; kill -KILL -1; echo done; read line")
        box.exec("true")  # by the end of which a process stands by for the next command
        process.write("\n")
        process.read()
        assert box.usage().processes == 1


def test_a_hook_can_use_and_close_its_sandbox():
    seen = []

    def hook(event):
        if isinstance(event, hutch.SandboxCreated):
            box.files.write("a", "from the hook")
        elif isinstance(event, hutch.CommandFinished):
            seen.append(box.usage().processes)
            box.close()
        elif isinstance(event, hutch.SandboxClosed):
            box.close()
            seen.append("closed")

    box = hutch.Sandbox(on_event=hook)
    assert box.exec("cat a").stdout == "from the hook"
    assert seen == [0, "closed"]


def test_a_hook_can_kill_the_command_that_it_is_warned_of():
    killed = threading.Event()

    def hook(event):
        if isinstance(event, hutch.LimitWarning):
            process.kill()
            killed.set()

    with hutch.Sandbox(on_event=hook, disk="10m") as box:
        process = box.spawn("read; head -c 9M /dev/zero > a; sleep 100")
        process.write("\n")
        assert process.wait(timeout=30).status == "cancelled"
        assert killed.wait(30)


def test_an_async_hook_always_runs_on_its_callers_loop():
    async def main():
        seen, closed = [], asyncio.Event()

        async def hook(event):
            await asyncio.sleep(0)
            seen.append((event.kind, asyncio.get_running_loop()))
            if isinstance(event, hutch.CommandFinished):
                await box.usage()
            if isinstance(event, hutch.SandboxClosed):
                closed.set()

        box = hutch.AsyncSandbox(on_event=hook, idle_timeout=1)
        await box.spawn("true")
        await closed.wait()
        kinds = ["sandbox.created", "command.started", "command.finished", "sandbox.closed"]
        assert seen == [(kind, asyncio.get_running_loop()) for kind in kinds]

    asyncio.run(main())


def test_an_async_hook_on_a_blocking_sandbox_is_reported(caplog):
    async def hook(event):
        pass

    with hutch.Sandbox(on_event=hook) as box:
        assert box.exec("true").ok
    assert "use AsyncSandbox" in caplog.text


def test_no_secret_and_no_command_reaches_the_log(caplog):
    def hook(event):
        raise ValueError(event)

    caplog.set_level(logging.DEBUG)
    with (
        hutch.Pool(size=1, reuse=True, on_event=hook, env={"TOKEN": "hush-token"}) as pool,
        pool.sandbox(key="hush-key") as box,
    ):
        box.exec("echo $TOKEN hush-text; exit 1", env={"OTHER": "hush-other"})
        box.run("hush_code")
        box.exec("sleep 60 # hush-slow", timeout=0.05)
        for command, options in [
            (["hush-program"], {}),
            (["echo", "hush-" * 100_000], {}),
            ("echo hush-cwd", {"cwd": "missing"}),
            ("echo hush-callback", {"on_stdout": int}),
        ]:
            with contextlib.suppress(OSError, ValueError):
                box.spawn(command, **options).wait()
            with contextlib.suppress(OSError, ValueError):
                list(box.stream(command, **options))
        box.spawn("sleep 60 # hush-left")
    assert "on_event raised ValueError" in caplog.text
    assert [each.getMessage() for each in caplog.records if "hush" in repr(vars(each))] == []
