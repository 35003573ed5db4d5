"""Deadlines hold, and blame nobody, while the process that calls hutch cannot run."""

import pytest
from support_callers import call, parametrize  # noqa: F401

# Every case gets going, and then the caller is held up once, for longer than any of them takes.
PROGRAM = """
import ctypes, os, signal, subprocess, threading, time

def hold_the_gil():
    ctypes.PyDLL(None).sleep(5)

def stop():
    subprocess.Popen(f"sleep 5; kill -CONT {os.getpid()}", shell=True)
    os.kill(os.getpid(), signal.SIGSTOP)

QUICK = "import time; print('go', flush=True); time.sleep(0.5); print('end')"
SLOW = QUICK.replace("0.5", "4")
SPIN = QUICK.replace("time.sleep(0.5)", "t = time.time() + 4\\nwhile time.time() < t: pass\\n0")
ASK = QUICK.replace("time.sleep(0.5)", "time.sleep(0.5); import host; host.answer()")
DETACH = "echo go; (setsid sh -c 'sleep 4; touch late' &); sleep 60"
cell = lambda code, **limit: lambda box, **own: box.interpreter().run(code, **limit, **own)
shell = lambda code, **limit: lambda box, **own: box.sh.run(code, **limit, **own)
CASES = {
    "quick run": lambda box, **own: box.run(QUICK + "; exit(3)", timeout=2, **own),
    "slow run": lambda box, **own: box.run(SLOW, timeout=2, **own),
    "busy run": lambda box, **own: box.run(SPIN, cpu_time=0.3, **own),
    "quick run with functions": lambda box, **own: box.run(ASK, timeout=2, **own),
    "slow run with functions": lambda box, **own: box.run(SLOW, timeout=2, **own),
}
if backend != "wasm":
    CASES |= {
        "quick cell": cell(QUICK, timeout=2),
        "slow cell": cell(SLOW, timeout=2),
        "busy cell": cell(SPIN, cpu_time=0.3),
        "quick cell with functions": cell(ASK, timeout=2),
        "quick shell": shell("echo go; sleep 0.5; echo end", timeout=2),
        "slow shell": shell("echo go; sleep 4; echo end", timeout=2),
        "detached": lambda box, **own: box.exec(DETACH, timeout=2, **own),
    }

class Box(hutch.Sandbox):
    pass

boxes = {}
for name in CASES:
    functions = {"answer": lambda: 42} if "functions" in name else None
    box = boxes[name] = Box(backend=backend, functions=functions, **options)
    box.run("")
    if "cell" in name:
        box.interpreter().run("kept = 1")
    if "shell" in name:
        box.sh = box.shell()
        box.sh.run("kept=1")

begun, seen = threading.Semaphore(0), {}

def attempt(name):
    box, once = boxes[name], iter([begun.release])
    result = CASES[name](box, on_stdout=lambda _: next(once, int)())
    is_prompt = result.duration < 4 or "quick" in name and "functions" in name  # which waits for us
    seen[name] = [result.status, result.stdout, sorted(result.limits_hit), is_prompt]
    if "cell" in name:
        assert box.interpreter().run("kept").value == "1"
    if "shell" in name:
        assert box.sh.run("echo $kept").stdout == "1\\n"
    assert not box.files.exists("late")
    seen[name].append("and it goes on")

threads = [threading.Thread(target=attempt, args=[name]) for name in CASES]
for thread in threads:
    thread.start()
for thread in threads:
    begun.acquire()
globals()[how]()
for thread in threads:
    thread.join()
print(json.dumps(seen))
"""


def expected(name):
    if "quick" in name:
        return ["error" if name == "quick run" else "ok", "go\nend\n", []]
    if "busy" in name:
        return ["cpu_limit", "go\n", ["cpu_time"]]
    return ["timeout", "go\n", ["timeout"]]


def check(seen):
    assert len(seen) >= 5
    assert seen == {name: [*expected(name), True, "and it goes on"] for name in seen}


@parametrize("native", "landlock-ordinary", "wasm")
def test_a_caller_that_holds_the_gil_changes_no_result(call):  # noqa: F811
    check(call(PROGRAM, how="hold_the_gil", options={}))


@parametrize("native-ordinary", "bubblewrap")
def test_a_caller_that_is_stopped_changes_no_result(call):  # noqa: F811
    check(call(PROGRAM, how="stop", options={}))


@pytest.mark.parametrize("expiry", ["ttl", "idle_timeout"])
@parametrize("native", "landlock-ordinary")
def test_nothing_runs_past_a_sandboxs_expiry_while_its_caller_is_held_up(call, expiry):  # noqa: F811
    program = """
        import ctypes, os, tempfile
        with tempfile.TemporaryDirectory() as folder:
            box = hutch.Sandbox(backend=backend, write=folder, **{expiry: 1.5})
            box.exec(f"(sleep 4; touch {folder}/late) >/dev/null 2>&1 &").check()
            ctypes.PyDLL(None).sleep(5)
            print(json.dumps(os.listdir(folder)))
    """
    assert call(program, expiry=expiry) == []
