"""What the conformance checks of the interpreter leave out: libraries, sabotage and bad input."""

import io
import json
import threading

import pytest

import hutch
from hutch.testing._expect import WAIT_TIMEOUT, eventually, sleepers

pytestmark = pytest.mark.usefixtures("native")


# Sends what the kernel itself could.
FORGE = """
import gc, json, os
kernel = next(each for each in gc.get_objects() if type(each).__name__ == "Kernel")
side = open(kernel._side, "wb", closefd=False)
def raw(data): side.write(data); side.flush()
def forge(say, **details):
    raw(json.dumps({"say": say, "cell": kernel.request["cell"], **details}).encode() + b"\\n")
"""


@pytest.fixture
def box():
    with hutch.Sandbox() as box:
        yield box


def test_an_interpreter_that_started_over_the_disk_limit_writes_once_there_is_room():
    with hutch.Sandbox(disk="257m") as box:
        box.exec("head -c 260M /dev/zero > big")
        assert box.usage().disk > 257 * 2**20
        python = box.interpreter()
        python.run("import os; os.remove('big')").check()
        assert not python.run("open('small', 'wb', 0).write(b'x')").check().state_lost


def kept_alive(interpreter):
    interpreter.run("kept = 42").check()
    yield interpreter
    cell = interpreter.run("kept")
    assert (cell.value, cell.stdout, cell.stderr, cell.state_lost) == ("42", "", "", False)


@pytest.fixture
def python(box):
    """An interpreter whose state must outlive the test."""
    yield from kept_alive(box.interpreter())


@pytest.fixture
def node(box):
    yield from kept_alive(box.interpreter("js"))


def pictures(cell):
    from PIL import Image

    assert {each.mime for each in cell.check().outputs} <= {"image/png"}
    return [Image.open(io.BytesIO(each.data)).convert("RGB") for each in cell.outputs]


def test_each_plot_comes_back_once_under_the_default_policy(python):
    python.run("import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt").check()
    red = "plt.figure(facecolor='red'); plt.plot([1, 2]); "
    for code, count in {
        red: 1,
        red + "plt.show(); " + red + "plt.show()": 2,
        red + "plt.gcf()": 1,
        red + "plt.savefig('a.png'); plt.close()": 0,
        "plt.figure(); None": 0,
    }.items():
        cell = python.run(code)
        assert [each.getpixel((0, 0)) for each in pictures(cell)] == [(255, 0, 0)] * count, code
        assert cell.stderr == ""
    failed = python.run(red + "1 / 0")
    assert (failed.error.name, len(failed.outputs)) == ("ZeroDivisionError", 1)


def test_pillow_images_are_png(python):
    code = "from PIL import Image\nImage.new('CMYK', (2, 3)).show()\nImage.new('RGB', (4, 5))"
    assert [each.size for each in pictures(python.run(code))] == [(2, 3), (4, 5)]


@pytest.mark.parametrize("preload", [[], ["pandas"]])
def test_a_data_frame_is_text_and_html(preload):
    with hutch.Sandbox(preload=preload) as box:
        python = box.interpreter()
        cell = python.run("import pandas\nframe = pandas.DataFrame({'a': [7, 8]})\nframe")
        forms = {each.mime: each.data for each in cell.outputs}
        assert forms["text/plain"] == cell.value == "   a\n0  7\n1  8"
        assert "<td>7</td>" in forms["text/html"]
        assert python.run("[frame.a.sum(), frame.a.to_numpy()]").json() == [15, [7, 8]]


def test_odd_repr_methods_do_not_fail_the_cell(python):
    code = """
from unittest.mock import Mock
class Odd:
    def _repr_html_(self): raise ValueError("no")
    def _repr_latex_(self): return None
    def _repr_json_(self): return {"a": 1}, {}
    def _repr_mimebundle_(self, **_): return {"text/plain": "odd", "text/markdown": "*a*"}
display(Odd())
display({"text/html": "<p>"}, raw=True)
Mock()
"""
    cell = python.run(code).check()
    assert [each.data for each in cell.outputs] == ["odd", "*a*", '{"a": 1}', "<p>"]
    assert "Odd._repr_html_ failed" in cell.stderr
    assert python.run("Odd").outputs == ()


def test_json_says_why_there_is_none(python):
    assert python.run("x = 1").json() is None
    with pytest.raises(hutch.CommandError, match="not JSON"):
        python.run("object()").json()
    with pytest.raises(hutch.CommandError, match="ZeroDivisionError") as raised:
        python.run("1 / 0").json()
    assert raised.value.result.stderr == ""


def test_variables_arrive_as_data(python):
    data = {"text": "'\"\\\n\0 \ud800 😀", "numbers": [1, -2.5, 10**30, True, None]}
    assert python.run("data", variables={"data": data}).json() == data


def test_to_dict_is_json(python):
    code = "display({'image/png': b'ab'}, raw=True); raise ValueError('\\ud800')"
    plain = json.loads(json.dumps(python.run(code).to_dict(), ensure_ascii=False).encode())
    assert plain["outputs"] == [{"mime": "image/png", "data": "YWI="}]
    assert (plain["error"]["name"], plain["state_lost"]) == ("ValueError", False)


def test_source_is_found_and_classes_pickle(python):
    python.run("import dataclasses\n@dataclasses.dataclass\nclass A: x: int\ndef f(): 1").check()
    code = "import inspect, pickle\n[inspect.getsource(f), pickle.loads(pickle.dumps(A(1))).x]"
    assert python.run(code).json() == ["def f(): 1\n", 1]


def test_the_workspace_cannot_shadow_the_kernels_imports(box, python):
    box.files.write("traceback.py", "raise SystemExit")
    assert "1 / 0" in python.run("1 / 0").error.traceback


def test_an_interrupted_await_leaves_nothing_running(python):
    python.run("import asyncio\nasync def spin():\n    while True: pass").check()
    for code in ("while True: await asyncio.sleep(0.01); print(1)", "await asyncio.gather(spin())"):
        assert python.run(code, timeout=0.3).timed_out
        cell = python.run("await asyncio.sleep(0.1); import gc; gc.collect()")
        assert (cell.status, cell.stdout, cell.stderr) == ("ok", "", "")


def test_an_interrupt_within_the_event_loop_loses_no_task(python):
    python.run("import asyncio, gc; cleaned = 0").check()
    code = "try:\n    print()\n    while True: await asyncio.sleep(0)\nfinally: cleaned += 1"
    for _ in range(20):
        cancel = threading.Event()
        cell = python.run(code, cancel=cancel, on_stdout=lambda _, cancel=cancel: cancel.set())
        assert cell.status == "cancelled"
    cell = python.run("before = cleaned; gc.collect(); before")
    assert (cell.value, cell.stderr) == ("20", "")


def test_catching_the_interrupt_is_still_a_timeout(python):
    cell = python.run("try:\n    while True: pass\nexcept KeyboardInterrupt: pass", timeout=0.3)
    assert cell.timed_out


def test_a_timeout_spares_what_earlier_cells_detached(box, python):
    python.run("import subprocess; subprocess.Popen(['sleep', '77'], start_new_session=True)")
    assert python.run("while True: pass", timeout=0.2).timed_out
    assert sleepers(box, 77) == 1


def test_a_cell_cancelled_beforehand_does_not_run(python):
    cancel = threading.Event()
    cancel.set()
    assert python.run("kept = 0", cancel=cancel).status == "cancelled"


def test_a_failing_callback_stops_the_cell(python):
    with pytest.raises(ZeroDivisionError):
        python.run("while True: print(1)", on_stdout=lambda _: 1 / 0)


def test_a_stuck_callback_does_not_hold_up_the_timeout(box, python):
    def stick(_):
        eventually(lambda: box.files.exists("stopped"), "the cell was never interrupted")

    code = "try:\n    while True: print('x' * 9999)\nfinally: open('stopped', 'w')"
    assert python.run(code, timeout=0.5, on_stdout=stick).timed_out


def test_output_and_value_are_bounded(python):
    cell = python.run("print('x' * 9999)", max_output=200)
    assert cell.ok and cell.truncated and len(cell.stdout) <= 200
    cell = python.run("'a' + 'x' * 9996 + 'z'", max_output=200)
    head, mark, tail = cell.value.split("\n")
    assert cell.truncated and len(cell.value) <= 200 and (head[:2], tail[-2:]) == ("'a", "z'")
    assert mark == f"[... {10000 - len(head) - len(tail)} characters cut ...]"
    cell = python.run("while True: print(1)", max_output=200, on_output_limit="kill")
    assert cell.status == "output_limit"


def test_rich_outputs_are_bounded(python):
    cell = python.run("for _ in range(20): display('x' * 2**20)")
    assert (cell.ok, cell.truncated, len(cell.outputs)) == (True, True, 16)
    cell = python.run("for n in range(1500): display(n)")
    assert (cell.ok, cell.truncated, len(cell.outputs)) == (True, True, 1000)


def test_collect_and_events_work_for_cells():
    events = []
    with hutch.Sandbox(on_event=events.append) as box:
        cell = box.interpreter().run("open('a.txt', 'w').write('hi')", collect="*.txt")
    assert cell.files == {"a.txt": b"hi"}
    assert [each.result for each in events if isinstance(each, hutch.CommandFinished)] == [cell]


def test_a_full_disk_is_blamed():
    with hutch.Sandbox(disk="1m") as box:
        python = box.interpreter()
        assert python.run("open('a', 'wb').write(bytes(2**21))").status == "disk_limit"
        assert python.run("import os; os.remove('a')").ok


def test_a_child_out_of_memory_is_not_blamed_on_a_later_cell(python):
    child = "import time; x = b'x' * 2**29; time.sleep(9)"
    hog = f"import subprocess; subprocess.run(['python', '-c', {child!r}]"
    assert python.run(hog + ", check=True)").status == "memory_limit"
    assert python.run(hog + ").returncode").value == "-9"
    assert python.run("1 / 0").status == "error"


@pytest.mark.parametrize(
    "code",
    [
        "import io, sys; sys.stdout = sys.stderr = io.StringIO()",
        "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "import sys; sys.stdout.close(); sys.stdin.close()",
        "import sys; sys.stdout.detach()",
        "import sys; del sys.stdout",
        "import os; os.closerange(0, 4)",
        "import os; pid = os.fork(); pid and os.waitpid(pid, 0)",
        "import os; os.mkdir('a'); os.chdir('a'); os.rmdir('../a')",
        "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)",
        "import builtins; builtins.repr = builtins.open = builtins.eval = builtins.len = None",
        "import sys, types; sys.modules['host'] = types.SimpleNamespace()",
        "import os; os.getpid = os.write = os.dup2 = None",
        "class E(Exception):\n    def __str__(self): raise self\nraise E",
        "def f(): f()\nf()",
        "x = []\nwhile True: x.append(open('/dev/null'))",
        "\0",
        "'\ud800'",
        "raise GeneratorExit",
    ],
)
def test_the_kernel_survives(python, code):
    assert not python.run(code).state_lost
    assert python.run("print('still here')").stdout == "still here\n"


def test_a_kernel_that_has_stopped_itself_goes_on_after_the_timeout(python):
    assert python.run("import os; os.kill(os.getpid(), 19)", timeout=0.3).status == "timeout"


@pytest.mark.parametrize(
    "code",
    [
        "import os; os.closerange(0, 999)",
        "import os; os.execvp('sleep', ['sleep', '99'])",
        "import ctypes; ctypes.string_at(0)",
        "import os; os.fork() and os._exit(1)",
    ],
)
def test_a_wrecked_kernel_is_replaced(box, code):
    python = box.interpreter()
    cell = python.run(code, timeout=1)
    assert cell.state_lost and not cell.ok
    assert python.run("6 * 7").value == "42"


def test_a_kernel_that_dies_between_cells_is_reported_once(box):
    python = box.interpreter()
    pid = python.run("import os; os.getpid()").json()
    box.exec(f"kill -9 {pid}; while kill -0 {pid}; do sleep 0.01; done; sleep 0.1")
    assert [python.run("1").state_lost for _ in range(2)] == [True, False]
    python.restart()
    assert not python.run("1").state_lost


def test_what_a_thread_prints_between_cells_is_dropped(box, python):
    python.run("""
import os, threading, time
def later():
    while not os.path.exists("go"): time.sleep(0.01)
    print("late " * 99999); display("late"); print("partial", end=""); open("done", "w")
threading.Thread(target=later).start()
""").check()
    box.exec("touch go; until [ -e done ]; do sleep 0.01; done", timeout=WAIT_TIMEOUT).check()
    cell = python.run("1")
    assert (cell.stdout, cell.outputs) == ("", ())


def test_forged_reports_are_only_data(python):
    python.run(FORGE).check()
    cell = python.run("""
raw(os.urandom(99999) + b"\\n" + b"[" * 99999 + b"\\n[]\\n" + b"x" * 2**26 + b"\\n")
raw(b'{"say": [], "cell": {}, "call": "a"}\\n')
for mime, data in [(1, ""), ("a/b", 1), ("image/png", "é"), ("a/b\\x1b", ""), ("a/b", "\\ud800")]:
    forge("output", mime=mime, data=data)
forge("done", exit_code="x", value=[], error={"name": 1}, json=1)
""")
    assert cell.outputs == (hutch.CellOutput("a/b", "?"),)
    assert (cell.exit_code, cell.value, cell.error.name) == (1, None, "")
    with pytest.raises(hutch.CommandError, match="not JSON"):
        python.run("forge('done', exit_code=0, value='x', json='[' * 99999)").json()


def test_a_report_that_would_swell_on_the_host_is_not_parsed(python):
    python.run(FORGE).check()
    cell = python.run("""
forge("output", mime="a/b", data="swollen", padding=["\\\\", *[[]] * 10**5, '"'])
display('\\\\"[],' * 10**5)
""")
    assert [each.data for each in cell.outputs] == ['\\"[],' * 10**5]


def test_a_flood_of_reports_still_times_out(box):
    cell = box.interpreter().run(
        FORGE + "while True: raw(b'{\\n[0, 0, 0, 0, 0, 0]\\n' * 999)", timeout=1
    )
    assert cell.timed_out


@pytest.mark.needs("node")
def test_a_missing_program_is_a_result():
    with hutch.Sandbox(env={"NODE_OPTIONS": "--no-such-option"}) as box:
        cell = box.interpreter("node").run("1")
    assert (cell.status, cell.state_lost) == ("error", True)
    assert "node" in cell.stderr


def test_closing_the_sandbox_ends_its_cell(box):
    python = box.interpreter()
    with pytest.raises(hutch.SandboxClosedError):
        python.run("print(1)\nwhile True: pass", on_stdout=lambda _: box.close())
    with pytest.raises(hutch.SandboxClosedError):
        python.run("1")


def test_a_pool_gives_the_next_user_a_fresh_interpreter():
    with hutch.Pool(size=1, reuse=True) as pool:
        for _ in range(2):
            with pool.sandbox() as box:
                cell = box.interpreter().run("seen = 'secret' in dir(); secret = 1; seen")
                assert (cell.value, cell.state_lost) == ("False", False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda box: box.interpreter("bash"), "only python and node"),
        (lambda box: box.interpreter("pyton"), "python"),
        (lambda box: box.interpreter(name=1), "must be text"),
        (lambda box: box.interpreter().run(b"1"), "must be text"),
        (lambda box: box.interpreter().run("1", stdin="x"), "variables="),
        (lambda box: box.interpreter().run("1", memory="1g"), "whole sandbox"),
        (lambda box: box.interpreter().run("1", timout=1), "timeout"),
        (lambda box: box.interpreter().run("1", variables=[1]), "must map names"),
        (lambda box: box.interpreter().run("1", variables={"a b": 1}), "variable's name"),
        (lambda box: box.interpreter().run("1", variables={"a": {1}}), "plain JSON"),
    ],
)
def test_bad_input_is_refused(box, call, message):
    with pytest.raises(hutch.PolicyError, match=message):
        call(box)


@pytest.mark.needs("node")
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("{a: 1}", {"a": 1}),
        ("async function main() { await 0; return 1 }\nmain()", 1),
        (
            "import p, {\n  sep as s } from 'path'; import * as os from 'os'\np.sep + s + os.EOL",
            "//\n",
        ),
        ("(await import('./lib.mjs')).default", 5),
        ("import 'os'\n`\nimport a from 'b'\nimport('c')`", "\nimport a from 'b'\nimport('c')"),
        ("['import' + 'a', 'import' + '(', 'import(']", ["importa", "import(", "import("]),
        ("require('fs').readFileSync(0, 'utf8')", ""),
        ("const process = 1, console = 2, JSON = 3, Buffer = 4, Object = 5; [Object]", [5]),
    ],
)
def test_node_takes_code_as_people_write_it(box, node, code, expected):
    box.files.write("lib.mjs", "export default 5")
    assert node.run(code, timeout=WAIT_TIMEOUT).json() == expected


@pytest.mark.needs("node")
def test_node_variables_replace_earlier_declarations(node):
    node.run("let a = 1; const b = 2").check()
    assert node.run("[a, b]", variables={"a": 3, "b": 4}).json() == [3, 4]


@pytest.mark.needs("node")
def test_node_sends_all_its_output_before_the_result(node):
    cell = node.run("for (let i = 0; i < 500; i++) console.log('x'.repeat(999))")
    assert len(cell.stdout) == 500_000


@pytest.mark.needs("node")
def test_node_displays_images_and_html(node):
    cell = node.run("display(Buffer.from('89504e4700', 'hex')); display('<p>', 'text/html')")
    assert [each.data for each in cell.outputs] == [b"\x89PNG\0", "<p>"]


def test_all_of_a_cell_that_awaits_runs_on_the_loop(python):
    python.run("import asyncio").check()
    assert python.run("task = asyncio.create_task(asyncio.sleep(0, 7))\nawait task").json() == 7
    assert python.run("await asyncio.sleep(0)\nasyncio.get_running_loop().is_running()").json()


@pytest.mark.needs("node")
@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("function f(:", "SyntaxError"),
        ("throw null", "Error"),
        ("Promise.reject(new RangeError())", "RangeError"),
        ("await new Promise(() => setTimeout(() => null.x))", "TypeError"),
        ("throw new Proxy({}, { getPrototypeOf() { throw 1 } })", "Error"),
    ],
)
def test_node_reports_errors(node, code, name):
    assert node.run(code).error.name == name


@pytest.mark.needs("node")
@pytest.mark.parametrize(
    "code",
    [
        "for (;;) console.log(1), console.error(1)",
        "process.stdout.write('x', 'utf8'); process.stdout.cork()",
        "await require('stream/promises').pipeline(['x'], process.stdout)",
    ],
)
def test_node_prints_again_whatever_befell_its_streams(node, code):
    for _ in range(5):  # an interrupt lands within a write about every other time
        node.run(code, timeout=0.2)
        cell = node.run("console.log('out'); console.error('err')")
        assert (cell.stdout, cell.stderr) == ("out\n", "err\n")


@pytest.mark.needs("node")
def test_an_interrupted_node_loop_stops(node):
    node.run("const { setTimeout: sleep } = require('timers/promises')").check()
    assert node.run("for (;;) { await sleep(5); console.log(1) }", timeout=0.5).timed_out
    assert node.run("await sleep(100)").stdout == ""
