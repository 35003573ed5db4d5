"""Checks of calling the host's functions from inside."""

import asyncio
import threading
import time

from hutch._sandbox.functions import HostFunctions
from hutch.testing._expect import WAIT_TIMEOUT, contains, ended, expect, same
from hutch.testing._framework import Subject, check


def _add(a: int, b: int = 0) -> int:
    return a + b


def _fail() -> None:
    raise LookupError("nothing there")


@check
def python_calls_host_functions_from_runs_commands_and_cells(subject: Subject) -> None:
    code, functions = "from host import add; print(add(1, b=2))", {"add": _add}
    ended(subject.run(code, functions=functions), "ok", "3\n")
    box = subject.sandbox(functions=functions, files={"call.py": code})
    ended(box.run(code), "ok", "3\n")
    ended(box.exec("python call.py && python call.py"), "ok", "3\n3\n")
    ended(box.interpreter().run(code), "ok", "3\n")
    same([entry.path for entry in box.files.list(".")], ["call.py"])


@check
def node_calls_host_functions_from_runs_commands_and_cells(subject: Subject) -> None:
    subject.needs_language("node")
    code, functions = "require('host').add(1, 2).then(console.log)", {"add": _add, "fail": _fail}
    ended(subject.run(code, "node", functions=functions), "ok", "3\n")
    box = subject.sandbox(functions=functions)
    ended(box.run(code, "node"), "ok", "3\n")
    ended(box.exec(["node", "-e", code]), "ok", "3\n")
    node = box.interpreter("node")
    many = "await Promise.all([...Array(100).keys()].map((n) => host.add(n, 1)))"
    same(node.run(many).json(), list(range(1, 101)))
    caught = "await host.fail().catch((e) => [e instanceof host.HostError, e.name, e.message])"
    same(node.run(caught).json(), [True, "LookupError", "nothing there"])


@check
def a_host_functions_error_can_be_caught_and_hides_the_host(subject: Subject) -> None:
    code = """
import host
for kind in (host.HostError, LookupError):
    try: host.fail()
    except kind as error: print(error.name, error)
host.fail()
"""
    result = subject.run(code, functions={"fail": _fail})
    ended(result, "error", "LookupError nothing there\n" * 2)
    contains(result.stderr, "LookupError: nothing there")
    expect(__file__ not in result.stderr, "the host's traceback was shown")


@check
def host_functions_run_concurrently(subject: Subject) -> None:
    subject.needs_processes()
    barrier = threading.Barrier(4, timeout=WAIT_TIMEOUT)
    code = """
import concurrent.futures, host
print(sorted(concurrent.futures.ThreadPoolExecutor(4).map(lambda _: host.meet(), range(4))))
"""
    ended(subject.run(code, functions={"meet": barrier.wait}), "ok", "[0, 1, 2, 3]\n")


@check
def forked_processes_get_their_own_answers(subject: Subject) -> None:
    subject.needs_processes()
    code = """
import host, multiprocessing
print(multiprocessing.get_context("fork").Pool(3).map(host.add, range(60), 1) == [*range(60)])
"""
    ended(subject.run(code, functions={"add": _add}), "ok", "True\n")


@check
async def async_host_functions_run_on_the_callers_loop(subject: Subject) -> None:
    loop = asyncio.get_running_loop()

    async def here() -> bool:
        return asyncio.get_running_loop() is loop

    async with subject.async_sandbox(functions={"here": here}) as box:
        code = "import host; print(host.here())"
        ended(await box.run(code), "ok", "True\n")
        ended(await (await box.interpreter()).run(code), "ok", "True\n")


@check
def waiting_for_the_host_does_not_use_up_the_timeout(subject: Subject) -> None:
    timeout = 2 + subject.startup_time
    box = subject.sandbox(functions={"wait": lambda: time.sleep(timeout + 0.5)}, timeout=timeout)
    code = "import host, time; host.wait(); print('back', flush=True); time.sleep(99)"
    process = box.spawn(["python", "-c", code], timeout=timeout)
    ended(box.interpreter().run(code), "timeout", "back\n")
    ended(process.wait(WAIT_TIMEOUT), "timeout", "back\n")


@check
def a_pending_call_does_not_let_code_run_without_bound(subject: Subject) -> None:
    subject.needs_processes()
    release = threading.Event()
    pending = "import host, threading, time; threading.Thread(target=host.wait).start()\n"
    functions = {"wait": lambda: release.wait(10 * WAIT_TIMEOUT)}
    try:
        spinning = subject.run(pending + "while True: pass", functions=functions, timeout=1)
        bounded = HostFunctions(functions, max_wait=1)
        sleeping = subject.run(pending + "time.sleep(999)", functions=bounded, timeout=1)
    finally:
        release.set()
    for result in (spinning, sleeping):
        ended(result, "timeout")
        expect(result.duration < 5 * WAIT_TIMEOUT, f"it ran for {result.duration:.0f} s")


@check
def host_calls_are_bounded_in_number_and_size(subject: Subject) -> None:
    functions = HostFunctions({"repeat": lambda text, n: text * n}, max_calls=3, max_size=1000)
    python = subject.sandbox(functions=functions).interpreter()
    for call, problem in {
        "[repeat('x', 1) for _ in range(4)]": "only 3 calls",
        "repeat('x' * 2000, 0)": "arguments of repeat are over 1000 bytes",
        "repeat('x', 2000)": "result of repeat is over 1000 bytes",
    }.items():
        error = python.run(f"from host import repeat\n{call}").error
        contains(error.message if error else "", problem)
    same(python.run("[repeat('x', n) for n in range(3)]").json(), ["", "x", "xx"])
