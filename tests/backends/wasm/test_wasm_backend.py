"""The wasm backend's workers, what it refuses, and the conformance checks that apply to it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support_conformance import CHECKS, run_check

import hutch.testing
from hutch._backends import registry
from hutch._backends.wasm.layout import Layout
from hutch.testing._expect import eventually

psutil = pytest.importorskip("psutil")
pytestmark = [pytest.mark.usefixtures("wasm"), pytest.mark.timeout(900)]

SLEEP = "import time; print(flush=True); time.sleep(99)"


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_conformance(check):
    run_check(check, "wasm")


def test_it_is_used_only_when_named():
    assert "wasm" not in [each.name for each in registry.candidates("auto")]
    assert hutch.run("print(1)", backend=hutch.Wasm(cache_size=0), isolation="vm").backend == "wasm"


@pytest.mark.parametrize(
    "options",
    [
        {"network": True},
        {"network": "host"},
        {"network": ["example.test"]},
        {"cpus": 0.5},
        {"open_files": 64},
        {"read": ["."]},
        {"project": "."},
        {"workspace": "kept"},
        {"preload": ["json"]},
        {"language": "bash"},
        {"security": hutch.Security(user="root")},
    ],
    ids=str,
)
def test_what_it_cannot_provide_is_refused(options):
    with pytest.raises(hutch.PolicyError, match=f"cannot provide {next(iter(options))}="):
        hutch.run("", backend="wasm", **options)


@pytest.mark.parametrize("size", [-1, 1.5, "8", True])
def test_a_bad_cache_size_is_refused(size):
    with pytest.raises(hutch.PolicyError, match="cache_size"):
        hutch.Wasm(cache_size=size)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda box: box.exec("ls"),
        lambda box: box.spawn(["python"]),
        lambda box: list(box.stream("ls")),
        lambda box: box.shell().run("ls"),
        lambda box: box.interpreter().run("1"),
        lambda box: box.run("int main;", "c"),
        lambda box: box.expose(8000),
        lambda box: box.run("", args=["\udcff"]),
    ],
)
def test_a_sandbox_says_what_it_cannot_do_and_goes_on(attempt):
    with hutch.Sandbox(backend="wasm") as box:
        with pytest.raises(hutch.PolicyError, match=r"wasm backend|WASI"):
            attempt(box)
        assert box.run("print(1)").stdout == "1\n"


def test_closing_ends_what_is_running():
    box = hutch.Sandbox(backend="wasm")
    with pytest.raises(hutch.SandboxClosedError):
        box.run(SLEEP, on_stdout=lambda _: box.close())


def test_a_timeout_ends_no_other_guest():
    with hutch.Sandbox(backend="wasm") as box, ThreadPoolExecutor(1) as threads:
        waiting = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
        patient = threads.submit(box.run, waiting, timeout=100)
        assert box.run(SLEEP, timeout=0.3).status == "timeout"
        box.files.write("go", "")
        assert patient.result().ok
        eventually(lambda: not box.files.under("/tmp").list(), "a script was left behind")


async def cancel_at_every_stage():
    async with hutch.AsyncSandbox(backend="wasm") as box:
        for delay in range(10):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run(SLEEP, stdin="x"), delay / 1000)
        return await box.run("print(1)")


def test_cancelling_a_task_leaves_the_sandbox_usable():
    assert asyncio.run(cancel_at_every_stage()).stdout == "1\n"


def test_a_pool_gives_each_user_a_clean_sandbox():
    with hutch.Pool(size=1, backend="wasm", files={"seed": ""}) as pool:
        for _ in range(2):
            with pool.sandbox() as box:
                code = "import os; print(os.listdir()); open('left', 'w')"
                assert box.run(code).stdout == "['seed']\n"


def start_caller(code, tmp_path):
    command = [sys.executable, "-c", f"import hutch, os, psutil, time\n{code}"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_nothing_outlives_a_killed_caller_even_if_it_has_forked(tmp_path):
    code = f"""
def fork(_):
    child = os.fork() or (time.sleep(60), os._exit(0))
    print(child, flush=True)
hutch.run({SLEEP!r}, backend="wasm", timeout=100, on_stdout=fork)
"""
    with start_caller(code, tmp_path) as caller:
        fork = psutil.Process(int(caller.stdout.readline()))
        helpers = set(psutil.Process(caller.pid).children(recursive=True)) - {fork}
        caller.kill()
    try:
        assert len(helpers) == 2
        eventually(lambda: all(map(is_gone, helpers)), "a worker runs on")
    finally:
        fork.kill()
    assert os.listdir(tmp_path)
    with start_caller("hutch.run('', backend='wasm').check()", tmp_path) as caller:
        assert caller.wait() == 0
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("victim", ["worker", "template"])
def test_a_helper_that_dies_costs_one_run(victim, tmp_path):
    code = f"""
def kill(_):
    template, worker = psutil.Process().children(recursive=True)
    {victim}.send_signal({signal.SIGKILL:d})
print(hutch.run({SLEEP!r}, backend="wasm", on_stdout=kill).status)
print(hutch.run("", backend="wasm").status)
"""
    with start_caller(code, tmp_path) as caller:
        assert caller.stdout.read().split() == ["sandbox_lost", "ok"]


def test_a_worker_that_finishes_just_after_its_template_died_is_not_kept(tmp_path):
    code = """
from hutch._backends.wasm.workers import Worker
def rest(worker, rest=Worker.set_idle):
    print(worker.pid, flush=True)
    worker.template._process.kill()
    worker.template._retire()
    rest(worker)
Worker.set_idle = rest
hutch.run("", backend="wasm")
import time; time.sleep(99)
"""
    with start_caller(code, tmp_path) as caller:
        try:
            pid = int(caller.stdout.readline())
            with contextlib.suppress(psutil.NoSuchProcess):
                worker = psutil.Process(pid)
                eventually(lambda: is_gone(worker), "the worker lives on")
        finally:
            caller.kill()


def test_a_fork_that_fails_costs_one_run(tmp_path):
    (tmp_path / "python").write_text(
        f"""#!{sys.executable}
import os, sys
real, turns = os.fork, iter([True, False, True])
os.fork = lambda: real() if next(turns) else os.read(-1, 0)
del sys.argv[:4]
exec(sys.argv.pop(1))
"""
    )
    (tmp_path / "python").chmod(0o755)
    code = f"""
import sys; sys.executable = {str(tmp_path / "python")!r}
def others(_):
    try: hutch.run("", backend="wasm")
    except hutch.BackendError as error: print("cannot fork" in str(error))
    print(hutch.run("", backend="wasm").status)
    stop.set()
import threading; stop = threading.Event()
print(hutch.run({SLEEP!r}, backend="wasm", on_stdout=others, cancel=stop).status)
"""
    with start_caller(code, tmp_path) as caller:
        assert caller.stdout.read().split() == ["True", "ok", "cancelled"]


def test_memory_that_no_poll_has_seen_is_found_at_the_end(tmp_path):
    code = """
from hutch._backends.wasm.watchdog import Bounds, Watchdog
watchdog = Watchdog(os.getppid(), lambda _, why: print(why))
watch = watchdog.watch(Bounds(memory=2**24))
held = b"x" * 2**26
watchdog.check_once_more(watch)
"""
    with start_caller(code, tmp_path) as caller:
        assert caller.stdout.read() == "memory_limit\n"


def test_a_limit_that_a_poll_and_the_last_check_both_find_is_no_deadlock(tmp_path):
    code = """
import signal, threading
from hutch._backends.wasm.watchdog import Bounds, Watchdog
signal.alarm(20)
def on_breach(watch, why):
    watchdog.usage(watch)
    print(why, flush=True)
    os._exit(0)
watchdog = Watchdog(os.getppid(), on_breach)
watch = watchdog.watch(Bounds(cpu_time=0))
with watchdog._spare_files():
    threading.Thread(target=watchdog.check_once_more, args=[watch]).start()
    time.sleep(0.2)
    time.thread_time = float  # or this thread's time would be taken for the polling thread's
    watchdog._check(watch)
"""
    with start_caller(code, tmp_path) as caller:
        assert caller.stdout.read() == "cpu_limit\n"


def test_runs_leak_no_descriptors_and_say_nothing(tmp_path, capfd):
    code = """
def round():
    for code in ("while True: pass", "print(1)", "1 / 0", "import os; os._exit(3)"):
        cpu_time = 0.05 if "while" in code else 20
        hutch.run(code, backend="wasm", stdin="x", functions={"f": abs}, cpu_time=cpu_time)
def count():  # the caller holds one for each worker
    helpers = psutil.Process().children(recursive=True)
    try:
        if all(held := [each.num_fds() for each in helpers]):
            return psutil.Process().num_fds() - len(helpers) + max(held)
    except psutil.Error:
        pass
    time.sleep(0.05)  # one is ending
    return count()
round()
before, deadline = count(), time.time() + 20
for _ in range(3): round()
for _ in range(10): hutch.run("", backend="wasm")
while count() > before and time.time() < deadline: time.sleep(0.02)
print(count() <= before)
"""
    hutch.run("", backend="wasm")
    capfd.readouterr()
    with start_caller(code, tmp_path) as caller:
        assert caller.stdout.read() == "True\n"
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_two_processes_build_cpython_once(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HUTCH_HOME", str(tmp_path / "home"))
    code = "print(hutch.run('print(1)', backend='wasm', timeout=2).stdout, end='')"
    with start_caller(code, tmp_path) as first, start_caller(code, tmp_path) as second:
        builders = set()
        while first.poll() is None:
            for each in psutil.Process().children(recursive=True):
                try:
                    builders |= {each.pid} if "componentize" in each.cmdline() else set()
                except psutil.Error:
                    continue
            time.sleep(0.2)
        assert (first.stdout.read(), second.stdout.read(), len(builders)) == ("1\n", "1\n", 1)
    assert capfd.readouterr().err.count("building CPython") == 2


def test_a_name_that_is_not_utf_8_is_refused():
    with pytest.raises(hutch.PolicyError, match="names in UTF-8"):
        hutch.run("", backend="wasm", files={"\udcff": ""})


def test_a_folder_that_cannot_be_made_whole_is_not_left(tmp_path):
    with pytest.raises(OSError, match="too long"):
        Layout(str(tmp_path / "top"), "/work/" + "x" * 300).make()
    assert os.listdir(tmp_path) == []
