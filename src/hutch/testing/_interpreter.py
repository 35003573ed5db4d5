"""Checks of the interpreters that keep their variables."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hutch._model.cell import Cell
from hutch._sandbox.interpreter.session import Interpreter
from hutch._sandbox.sandbox import Sandbox
from hutch.testing._expect import (
    OVERSHOOT,
    WAIT_TIMEOUT,
    contains,
    ended,
    eventually,
    expect,
    same,
    sleepers,
)
from hutch.testing._framework import Subject, check

_RICH = """
class Rich:
    def __repr__(self): return "rich"
    def _repr_html_(self): return "<b>rich</b>"
    def _repr_png_(self): return b"\\x89PNG\\xff"
"""


def _open(
    subject: Subject, language: str = "python", **options: Any
) -> tuple[Sandbox, Interpreter]:
    """An interpreter with a variable in it, which `_state_is_kept` looks for."""
    subject.needs_language(language)
    box = subject.sandbox(**options)
    interpreter = box.interpreter(language)
    ended(interpreter.run("kept = 42"), "ok", "")
    return box, interpreter


def _gives(cell: Cell, value: str | None, stdout: str = "") -> None:
    expect(cell.error is None, f"it raised {cell.error}")
    ended(cell, "ok", stdout)
    same((cell.value, cell.state_lost), (value, False))


def _raised(cell: Cell, name: str) -> str:
    """Return the traceback."""
    ended(cell, "error")
    same(cell.error and cell.error.name, name)
    return cell.error.traceback if cell.error else ""


def _state_is_kept(interpreter: Interpreter) -> None:
    _gives(interpreter.run("kept"), "42")


def _state_was_lost(cell: Cell, interpreter: Interpreter) -> None:
    expect(cell.state_lost, f"{cell!r} does not say that the state was lost")
    ended(interpreter.run("kept"), "error")
    _gives(interpreter.run("6 * 7"), "42")


@check
def interpreter_keeps_variables_and_gives_the_last_value(subject: Subject) -> None:
    box, python = _open(subject, files={"helper.py": "N = 3"})
    _gives(python.run("import helper\ndef f(): return kept + helper.N"), None)
    _gives(python.run("print('é')\nstr(f())"), "'45'", "é\n")
    same(python.run("{'sum': n + kept}", variables={"n": 1}).json(), {"sum": 43})
    expect(box.interpreter() is python, "a second call gave another interpreter")
    _raised(box.interpreter(name="other").run("kept"), "NameError")


@check
def a_failed_cell_shows_the_users_lines_and_no_earlier_output(subject: Subject) -> None:
    _, python = _open(subject)
    _gives(python.run("print('earlier', end='')\ndef f():\n    return 1 / 0"), None, "earlier")
    traceback = _raised(cell := python.run("f()"), "ZeroDivisionError")
    same((cell.stdout, cell.stderr, traceback.count('File "')), ("", "", 2))
    contains(traceback, "return 1 / 0")
    contains(_raised(python.run("def broken(:"), "SyntaxError"), "def broken(:")
    _raised(python.run("input()"), "EOFError")
    same(python.run("exit(3)").exit_code, 3)
    _state_is_kept(python)


@check
def cells_can_await_and_can_run_their_own_loop(subject: Subject) -> None:
    _, python = _open(subject)
    _gives(python.run("import asyncio\nx = await asyncio.sleep(0, 1)\nx"), "1")
    _gives(python.run("asyncio.run(asyncio.sleep(0, 2))"), "2")
    _gives(python.run("await asyncio.get_running_loop().run_in_executor(None, int, 3)"), "3")


@check
def a_cells_output_is_live_and_includes_children_and_c(subject: Subject) -> None:
    box, python = _open(subject)
    code = """
import ctypes, os, time
print("python")
os.system("echo child")
ctypes.CDLL(None).printf(b"c\\n")
while not os.path.exists("seen"): time.sleep(0.01)
"""

    def on_stdout(text: str) -> None:
        if text.endswith("c\n"):
            box.files.write("seen", "")

    _gives(python.run(code, on_stdout=on_stdout), None, "python\nchild\nc\n")


@check
def cells_give_rich_outputs_in_order(subject: Subject) -> None:
    _, python = _open(subject)
    cell = python.run(_RICH + "display('first')\nRich()")
    _gives(cell, "rich")
    forms = [("text/plain", "rich"), ("text/html", "<b>rich</b>"), ("image/png", b"\x89PNG\xff")]
    same([(each.mime, each.data) for each in cell.outputs], [("text/plain", "first"), *forms])


@check
def a_timeout_interrupts_the_cell_and_keeps_the_state(subject: Subject) -> None:
    box, python = _open(subject)
    python.run("import asyncio, os, subprocess").check()
    for code in (
        "while True: pass",
        "await asyncio.sleep(99)",
        "os.system('sleep 991')",
        "subprocess.Popen(['sleep', '991'], start_new_session=True).wait()",
    ):
        cell = python.run(
            f"print('before', end='')\n{code}", timeout=(1 + subject.startup_time) / 2
        )
        ended(cell, "timeout", "before")
        expect(not cell.state_lost, f"{code} cost the state")
        _state_is_kept(python)
    eventually(lambda: not sleepers(box, 991), "a child outlived its cell's timeout")


@check
def a_cell_that_will_not_stop_costs_the_state(subject: Subject) -> None:
    _, python = _open(subject)
    python.run("import signal").check()
    cell = python.run("signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass", timeout=1)
    ended(cell, "timeout")
    _state_was_lost(cell, python)


@check
def cpu_time_holds_for_each_cell(subject: Subject) -> None:
    _, python = _open(subject, cpu_time=subject.startup_time / 2, timeout=60)
    ended(python.run("while True: pass"), "cpu_limit")
    _gives(python.run("import time; time.sleep(0.3); kept"), "42")


@check
def a_cell_out_of_memory_costs_the_state_but_not_the_files(subject: Subject) -> None:
    subject.needs_enforced("memory")
    box, python = _open(subject, memory="128m", files={"data": "safe"})
    cell = python.run(f"import time\nhog = b'x' * {128 + OVERSHOOT} * 2**20\ntime.sleep(20)")
    ended(cell, "memory_limit")
    _state_was_lost(cell, python)
    same(box.files.read_text("data"), "safe")


@check
def a_cell_can_be_cancelled_interrupted_and_restarted(subject: Subject) -> None:
    _, python = _open(subject)
    code, cancel = "print('go')\nwhile True: pass", threading.Event()
    ended(python.run(code, cancel=cancel, on_stdout=lambda _: cancel.set()), "cancelled")
    ended(python.run(code, on_stdout=lambda _: python.interrupt()), "cancelled")
    _state_is_kept(python)
    cell = python.run(code, on_stdout=lambda _: python.restart())
    ended(cell, "cancelled")
    _state_was_lost(cell, python)


@check
def concurrent_cells_queue(subject: Subject) -> None:
    _, python = _open(subject)
    code = "import time\nprint(n)\ntime.sleep(0.01)\nn"
    with ThreadPoolExecutor(8) as threads:
        cells = list(threads.map(lambda n: python.run(code, variables={"n": n}), range(8)))
    for n, cell in enumerate(cells):
        _gives(cell, str(n), f"{n}\n")


@check
async def cancelling_a_task_interrupts_its_cell(subject: Subject) -> None:
    subject.needs_processes()
    async with subject.async_sandbox() as box:
        python, running = await box.interpreter(), asyncio.Event()
        code = "kept = 42\nprint('go')\nwhile True: pass"
        task = asyncio.create_task(python.run(code, on_stdout=lambda _: running.set()))
        await asyncio.wait_for(running.wait(), WAIT_TIMEOUT)
        task.cancel()
        await asyncio.wait([task])
        expect(task.cancelled(), "the task was not cancelled")
        _gives(await python.run("kept"), "42")


@check
def multiprocessing_works_in_a_cell(subject: Subject) -> None:
    _, python = _open(subject)
    python.run("import multiprocessing\ndef f(n): return n + kept").check()
    code = "with multiprocessing.Pool(2) as p: r = p.map(f, [1, 2])\nr"
    _gives(python.run(code), "[43, 44]")


@check
def a_kernel_that_exits_is_a_result(subject: Subject) -> None:
    _, python = _open(subject)
    cell = python.run("import os; print('last words'); os._exit(7)")
    ended(cell, "error", "last words\n")
    same(cell.exit_code, 7)
    _state_was_lost(cell, python)


@check
def an_idle_interpreter_lets_the_sandbox_idle_out(subject: Subject) -> None:
    box = subject.sandbox(idle_timeout=2)
    _gives(box.interpreter().run("6 * 7"), "42")
    eventually(lambda: box.closed, "the sandbox never idled out")


@check
def node_cells_keep_variables_and_can_await(subject: Subject) -> None:
    _, node = _open(subject, "node", files={"helper.js": "exports.n = 3"})
    _gives(node.run("const a = await Promise.resolve(1); console.log('é')"), None, "é\n")
    _gives(node.run("const a = require('./helper').n + kept; [a]"), "[ 45 ]")
    _gives(node.run("import { sep } from 'node:path'\nsep"), "'/'")
    same(node.run("({ sum: a + n })", variables={"n": 1}).json(), {"sum": 46})
    traceback = _raised(cell := node.run("\nnull.x"), "TypeError")
    same((cell.stdout, traceback.count("\n    at ")), ("", 1))
    contains(traceback, ">:2:")


@check
def a_timeout_interrupts_a_node_cell(subject: Subject) -> None:
    _, node = _open(subject, "node")
    for code in ("while (true);", "await new Promise(() => {})"):
        cell = node.run(f"console.log('before'); {code}", timeout=(1 + subject.startup_time) / 2)
        ended(cell, "timeout", "before\n")
        _state_is_kept(node)
    cell = node.run("await 1; while (true);", timeout=1)
    ended(cell, "timeout")
    _state_was_lost(cell, node)
