"""What the conformance checks of host functions leave out: odd handlers, sabotage, bad input."""

import asyncio
import functools
import sys
import threading

import pytest

import hutch
from hutch.testing._expect import WAIT_TIMEOUT, eventually

pytestmark = pytest.mark.usefixtures("native")


def echo(value=None):
    return value


def test_values_cross_unchanged():
    value = {"text": "'\"\\\n\0 \ud800 😀" * 50_000, "rest": [1, 2.5, None, True]}
    with hutch.Sandbox(functions={"echo": echo}) as box:
        cell = box.interpreter().run("import host; host.echo(v) == v", variables={"v": value})
    assert cell.json() is True


def test_async_handlers_share_one_loop_under_the_blocking_api():
    async def loop_id():
        return id(asyncio.get_running_loop())

    code = "import host; print(host.a() == host.b())"
    assert hutch.run(code, functions={"a": loop_id, "b": lambda: loop_id()}).stdout == "True\n"


def test_a_handler_can_use_its_own_sandbox():
    with hutch.Sandbox(functions={"shell": lambda line: box.exec(line).stdout}) as box:
        assert box.interpreter().run("import host; host.shell('echo hi')").json() == "hi\n"


def test_a_function_may_have_a_builtins_name():
    names = ["len", "select", "os", "type", "filter"]
    code = f"import host; print([getattr(host, name)(1) for name in {names}])"
    assert hutch.run(code, functions=dict.fromkeys(names, echo)).stdout == "[1, 1, 1, 1, 1]\n"


async def exits():
    sys.exit("bye")


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("handler", "name", "message"),
    [
        (lambda: sys.exit("bye"), "SystemExit", "bye"),
        (exits, "SystemExit", "bye"),
        (cancelled, "HostError", "cancelled"),
        (lambda: next(iter(())), "StopIteration", ""),
        (lambda: b"\xff".decode(), "UnicodeDecodeError", "0xff"),
        (lambda: object(), "HostError", "not JSON"),
        (lambda: float("nan"), "HostError", "not JSON"),
        (lambda needed: 1, "TypeError", "needed"),
    ],
)
def test_whatever_a_handler_does_is_an_error_inside(handler, name, message):
    code = "import host\ntry: host.f()\nexcept host.HostError as e: print(e.name, e)"
    printed = hutch.run(code, functions={"f": handler}).check().stdout
    assert printed.split()[0] == name and message in printed


def test_stopping_a_cell_cancels_its_calls_and_later_calls_work():
    cancel, given_up = threading.Event(), threading.Event()

    async def hang():
        try:
            cancel.set()
            await asyncio.sleep(999)
        finally:
            given_up.set()

    with hutch.Sandbox(functions={"hang": hang, "echo": echo}) as box:
        python = box.interpreter()
        assert python.run("import host; host.hang()", cancel=cancel).status == "cancelled"
        assert given_up.wait(WAIT_TIMEOUT)
        assert python.run("host.echo(1)").value == "1"


def test_forged_calls_cannot_pass_the_bounds():
    release, running = threading.Event(), []

    def hold(*_):
        running.append(1)
        release.wait(3 * WAIT_TIMEOUT)

    code = """
import json, os, time
def send(**call): open(3, "w", closefd=False).write(json.dumps(call) + "\\n")
for odd in ({"name": []}, {"name": "__class__"}, {"args": 1}, {"kwargs": []}, {"call": {}}):
    send(**{"call": "a", "name": "hold", "args": [], "kwargs": {}, **odd})
send(call="b", name="hold", args=["x" * 2000], kwargs={})
print(open(3, closefd=False).read(10) and "refused", flush=True)
input()
for n in range(500): send(call=str(n), name="hold", args=[], kwargs={})
input()
"""
    with hutch.Sandbox(functions=hutch.HostFunctions({"hold": hold}, max_size=1000)) as box:
        process = box.spawn(["python", "-c", code])
        assert (process.read(WAIT_TIMEOUT), running) == ("refused\n", [])
        process.write("\n")
        eventually(lambda: len(running) >= 16, "the calls never came")
        process.write("\n")
        assert process.wait(WAIT_TIMEOUT).ok
        release.set()
    assert len(running) == 16


def test_large_calls_under_way_are_bounded_together():
    release = threading.Event()
    functions = {"hold": lambda _: release.wait(WAIT_TIMEOUT), "release": release.set}
    code = """
import concurrent.futures as futures, host
calls = [futures.ThreadPoolExecutor().submit(host.hold, "x" * 800) for _ in range(5)]
print(next(futures.as_completed(calls)).exception())
host.release()
"""
    result = hutch.run(code, functions=hutch.HostFunctions(functions, max_size=1000))
    assert "too large together" in result.check().stdout


def test_a_process_without_the_descriptor_is_told_what_to_do():
    child = (
        "['python', '-c', 'import asyncio, host; asyncio.new_event_loop(); print(host.echo(1))']"
    )
    code = f"import subprocess as s; s.run({child}); s.run({child}, pass_fds=[3])"
    result = hutch.run(code, functions={"echo": echo})
    assert result.stdout == "1\n" and "pass_fds=[3]" in result.stderr


def test_spoiling_the_module_is_the_codes_own_problem():
    call = "import host; print(host.echo(1))"
    folder = "import host, os, shutil; d = os.path.dirname(host.__file__); shutil.rmtree(d)"
    with hutch.Sandbox(functions={"echo": echo}) as box:
        box.run(folder).check()
        assert box.run(call).stdout == "1\n"
        box.run(folder + "; os.symlink('/etc', d)").check()
        assert box.exec("echo hi").stdout == "hi\n"


def test_the_callers_import_path_is_kept():
    options = {"env": {"PYTHONPATH": "lib"}, "files": {"lib/a.py": ""}, "functions": {"f": echo}}
    assert hutch.run("import a, host", **options).ok


def test_pools_offer_functions():
    with hutch.Pool(size=1, functions={"echo": echo}) as pool, pool.sandbox() as box:
        assert box.run("import host; print(host.echo(1))").stdout == "1\n"
        assert list(box.functions) == ["echo"]


@pytest.mark.needs("node")
def test_node_can_import_them():
    code = "import { echo } from 'host'; console.log(await echo('a'))"
    assert hutch.run_file("a.mjs", "node", content=code, functions={"echo": echo}).stdout == "a\n"
    with hutch.Sandbox(functions={"echo": echo}) as box:
        assert box.interpreter("node").run(code).stdout == "a\n"


def test_signatures_are_described_without_the_hosts_objects():
    def search(query: "str", limit: int = 5, client=sys, key=None) -> list[str]:
        """Find pages,
        best first.

        Not this.
        """

    functions = hutch.HostFunctions({"find": functools.partial(search, key="secret"), "echo": echo})
    assert functions.describe() == (
        "find(query: str, limit: int = 5, client=...) -> list[str]\n"
        "    Find pages, best first.\n"
        "echo(value=None)"
    )
    assert hutch.Sandbox().functions.describe() == ""


@pytest.mark.parametrize(
    ("functions", "bounds", "message"),
    [
        ([echo], {}, "must map names"),
        ({"a-b": echo}, {}, "cannot name"),
        ({"class": echo}, {}, "cannot name"),
        ({"_link": echo}, {}, "cannot name"),
        ({"a": 1}, {}, "give a function"),
        ({}, {"max_calls": 0}, "max_calls"),
        ({}, {"max_size": "lots"}, "max_size"),
        ({}, {"max_wait": -1}, "max_wait"),
    ],
)
def test_bad_input_is_refused(functions, bounds, message):
    with pytest.raises(hutch.PolicyError, match=message):
        hutch.Sandbox(functions=hutch.HostFunctions(functions, **bounds) if bounds else functions)


def test_an_async_function_that_raises_keyboard_interrupt_only_fails_its_call():
    async def give_up():
        raise KeyboardInterrupt

    functions = hutch.HostFunctions({"give_up": give_up}, max_wait=1)
    result = hutch.run("import host; host.give_up()", functions=functions)
    assert (result.status, "KeyboardInterrupt" in result.stderr) == ("error", True)
