"""What the soak does: programs with known results, and the lives of lasting sandboxes.

No result depends on speed. What must end by a limit would otherwise sleep for minutes.
"""

import asyncio
import contextlib
import os
import random
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import soak_slots
from enclosure import PATIENCE, WITH_SLOTS, eventually, expect, guest_running, workspace_name

import hutch

LIMITS = {"memory": "64m", "disk": "2m", "processes": 12, "timeout": PATIENCE}

_SLEEP = f"import time; time.sleep({PATIENCE / 2})"
_FLOOD = f"print('x' * 99999, flush=True)\n{_SLEEP}"
_THREADS = f"""
import _thread, time
for _ in range(30):
    _thread.start_new_thread(time.sleep, ({PATIENCE},))
{_SLEEP}
"""
_FILL = f"""
with open("big", "wb", buffering=0) as file:
    for _ in range(16):
        file.write(b"x" * 2**18)
{_SLEEP}
"""


class Program(NamedTuple):
    """Each gets a word of its own as its argument, and as input if it reads any."""

    weight: int
    code: str
    status: str = "ok"
    exit_code: int | None = 0
    stdout: str | None = "{}\n"
    options: tuple = ()


_ECHO = "import sys; print(sys.argv[1], flush=True)\n"
_BASH = (("language", "bash"),)
_KILL_FLOOD = (("max_output", 1000), ("on_output_limit", "kill"))

PROGRAMS = {
    "print": Program(700, _ECHO),
    "stdin": Program(80, "print(input())"),
    "bash": Program(60, 'echo "$1"', options=_BASH),
    "exit": Program(50, _ECHO + "sys.exit(3)", "error", 3),
    "raise": Program(30, _ECHO + "1 / 0", "error", 1),
    "signal": Program(10, _ECHO + "import os; os.kill(os.getpid(), 9)", "error", 137),
    "collect": Program(20, _ECHO + "open('out', 'w').write(sys.argv[1])"),
    "long output": Program(10, "import sys; print(sys.argv[1] * 9999)", stdout="{0}" * 9999 + "\n"),
    "orphan": Program(10, '(true &); echo "$1"', options=_BASH),
    "timeout": Program(8, _SLEEP, "timeout", None, "", (("timeout", 0.02),)),
    "cpu": Program(3, "while 1: pass", "cpu_limit", None, "", (("cpu_time", 0.02),)),
    "memory": Program(2, _ECHO + f"held = b'x' * 2**28\n{_SLEEP}", "memory_limit", 137),
    "disk": Program(5, _ECHO + _FILL, "disk_limit", None),
    "processes": Program(5, _ECHO + _THREADS, "process_limit", None),
    "output": Program(7, _FLOOD, "output_limit", None, None, _KILL_FLOOD),
}
_ENDLESS = Program(0, _ECHO + _SLEEP, "cancelled", None)
_CANCELLED_SHARE = 0.03
_SHARE_FOR_SLOTS = 0.25


def one_run(backend, seed):
    """Returns a count of the statuses, as `one_sandbox` does."""
    chance = random.Random(seed)
    options = LIMITS | {"backend": backend}
    if chance.random() < 0.005:
        options |= chance.choice([{"warm": False}, {"memory": "80m"}])
    if chance.random() < _CANCELLED_SHARE:
        return Counter([asyncio.run(_cancel_task(chance, hutch.arun(_SLEEP, **options)))])
    if backend in WITH_SLOTS and chance.random() < _SHARE_FOR_SLOTS:
        return Counter([soak_slots.plant_or_look(chance, _word(chance), options)])
    return Counter([_any_program(chance, lambda code, **own: hutch.run(code, **options | own))])


def one_sandbox(backend, seed, runs):
    chance, seen = random.Random(seed), Counter()
    options = LIMITS | {"backend": backend}
    if chance.random() < 0.1:
        asyncio.run(_cancel_task(chance, _live_for_ever(options)))
    with contextlib.ExitStack() as stack:
        if chance.random() < 0.1:
            options["workspace"] = workspace_name(_word(chance))
            stack.callback(hutch.workspaces.remove, options["workspace"], backend=backend)
        box = stack.enter_context(hutch.Sandbox(**options))
        extra_at = chance.randrange(runs)
        for number in range(runs):
            seen[status := _any_program(chance, box.run)] += 1
            if status == "disk_limit":
                box.files.remove("big")
            if number == extra_at:
                chance.choice(EXTRAS)(box, _word(chance))
        if chance.random() < 0.005:
            seen[_freeze_guest(box)] += 1
    return seen


def everything_once(backend, seed):
    """Loads all that the soak needs, and leaves the same spare sandboxes waiting each time."""
    chance, seen = random.Random(seed), Counter()
    options = LIMITS | {"backend": backend}
    with hutch.Sandbox(**options) as box:
        for extra in EXTRAS:
            extra(box, _word(chance))
        for name in PROGRAMS:
            seen[_run(box.run, name, _word(chance))] += 1
            box.exec(["rm", "-f", "big"])
        seen[_cancel_by_event(chance, box.run, _ENDLESS)] += 1
    hutch.run("", **options, workspace=workspace_name(seed)).check()
    hutch.workspaces.remove(workspace_name(seed), backend=backend)
    for change in ({"warm": False}, {"memory": "80m"}, {}):
        hutch.run("", **options | change).check()
    return seen


def _word(chance):
    return f"w{chance.getrandbits(48):012x}"


def _any_program(chance, run):
    if chance.random() < _CANCELLED_SHARE:
        return _cancel_by_event(chance, run, chance.choice([_ENDLESS, PROGRAMS["print"]]))
    (name,) = chance.choices(list(PROGRAMS), [each.weight for each in PROGRAMS.values()])
    return _run(run, name, _word(chance))


def _run(run, name, word):
    program = PROGRAMS[name]
    own = {"stdin": {"stdin": word}, "collect": {"collect": "out"}}.get(name, {})
    result = run(program.code, args=[word], **own, **dict(program.options))
    expect(
        result.status == program.status
        and program.exit_code in (None, result.exit_code)
        and (program.stdout is None or result.stdout == program.stdout.format(word))
        and result.files == ({"out": word.encode()} if name == "collect" else {}),
        f"{name} {word} gave {_brief(result)}",
    )
    return str(result.status)


def _brief(result):
    return {name: f"{value!s:.200}" for name, value in result.to_dict().items()}


def _moment(chance):
    """Anywhere from before a start to after an end, on a fast backend or a slow one."""
    return 10 ** chance.uniform(-4, -0.5)


def _cancel_by_event(chance, run, program):
    word, cancel = _word(chance), threading.Event()
    (timer := threading.Timer(_moment(chance), cancel.set)).start()
    result = run(program.code, args=[word], cancel=cancel)
    was_set = cancel.is_set()
    timer.cancel()
    timer.join()
    finished = (result.status, result.stdout) == (program.status, f"{word}\n")
    stopped = was_set and result.status == "cancelled" and f"{word}\n".startswith(result.stdout)
    expect(finished or stopped, f"a cancelled {word} gave {_brief(result)}")
    return str(result.status)


async def _cancel_task(chance, endless):
    task = asyncio.create_task(endless)
    await asyncio.sleep(_moment(chance))
    task.cancel()
    await asyncio.wait([task])
    expect(task.cancelled(), f"a cancelled task ended as {task}")
    return "task cancelled"


async def _live_for_ever(options):
    async with hutch.AsyncSandbox(**options) as box:
        await box.run(_SLEEP)


def _freeze_guest(box):
    """Code cannot lose its sandbox on these backends, so the driver stops the guest for it."""
    word = f"{PATIENCE}.{int.from_bytes(os.urandom(6))}"
    victim, bystander = box.spawn(["sleep", word]), box.spawn(["cat"])
    eventually(lambda: guest_running(word), "a command's guest was not found").suspend()
    victim.kill()  # to which the guest gives no answer
    status = bystander.wait().status
    expect(status == "sandbox_lost", f"a frozen guest gave {status}")
    return str(status)


def _files(box, word):
    box.files.write("folder/file", word * 20_000)
    expect(box.files.read_text("folder/file") == word * 20_000, "a file came back changed")
    box.files.remove("folder")


def _server_left_running(box, word):
    process = box.spawn(["cat"])
    process.write(word)
    expect(process.poll() is None, "a background process ended")


def _stream_left_early(box, word):
    for event in box.stream(f"echo {word}; exec sleep {PATIENCE}"):
        expect(event.text == f"{word}\n", f"a stream began with {event}")
        break


def _shell(box, word):
    shell = box.shell()
    shell.run(f"X={word}")
    expect(shell.run("echo $X").stdout.strip() == word, "a shell forgot its variable")


def _interpreter(box, word):
    python = box.interpreter()
    python.run(f"x = {word!r}")
    expect(python.run("x").value == repr(word), "an interpreter forgot its variable")


def _fork(box, word):
    box.files.write("kept", word)
    with box.fork() as copy:
        expect(copy.files.read_text("kept") == word, "a fork lost a file")


def _snapshot(box, word):
    box.files.write("kept", word)
    with tempfile.TemporaryDirectory() as folder:
        box.snapshot(path := Path(folder, "state.tar"))
        expect(word.encode() in path.read_bytes(), "a snapshot lost a file")


EXTRAS = (_files, _server_left_running, _stream_left_early, _shell, _interpreter, _fork, _snapshot)
