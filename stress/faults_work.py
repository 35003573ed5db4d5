"""What the caller does while a fault strikes, and what must work after it."""

import contextlib
import errno
import gc
import os
import re
import resource
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from enclosure import PATIENCE, WITH_SLOTS, expect, workspace_name

import hutch

_KEPT = "what was stored before the fault"
_OUT_OF_ROOM = (errno.ENOSPC, errno.EMFILE)
_RUNS_IN_A_ROW = 6
_LOOK_AND_PLANT = """
import os, time
found = os.listdir()
os.mkdir("left")
if os.fork() == 0:
    time.sleep(60)
    os._exit(0)
print(found)
"""


def store(backend, folder):
    with _in_workspace(backend) as box:
        box.files.write("kept", _KEPT)
        box.snapshot(folder / "state.tar")
    _export(backend, folder)


def warm_up(backend, folder):
    """Until hutch holds all that it keeps ready, which is then not taken for growth."""
    if backend == "wasm":  # it keeps a second worker once two runs have come close together
        nap = partial(hutch.run, language="node", backend=backend)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(nap, ["setTimeout(() => {}, 1000)"] * 2))
    for _ in range(2):  # the second time, the spare sandboxes are waiting
        recover(backend, folder)


def forget(backend):
    if backend != "wasm":
        hutch.workspaces.remove(workspace_name("kept"), backend=backend)


def work(backend, folder, first):
    """Takes the steps in turn, from the `first`, until the driver says stop. Counts what came."""
    seen = Counter()
    while not seen or (folder / "go").exists():
        seen[_attempt(STEPS[(first + seen.total()) % len(STEPS)], backend, folder)] += 1
    return seen


def work_short_of_descriptors(backend, folder, first, left):
    """Takes one step, with only so many descriptors left to open."""
    hutch.run, hutch.Sandbox, hutch.workspaces  # noqa: B018  Python itself needs one to load them.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    hoard = []
    with contextlib.suppress(OSError):
        while True:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
    try:
        for _ in range(left):
            os.close(hoard.pop())
        return Counter([_attempt(STEPS[first % len(STEPS)], backend, folder)])
    finally:
        for fd in hoard:
            os.close(fd)


def recover(backend, folder):
    """Every step must work at the first attempt. What was stored is read before it is rewritten."""
    _run(backend, folder)
    if backend != "wasm":
        with tarfile.open(folder / "export.tar") as archive:
            expect(archive.extractfile("kept").read().decode() == _KEPT, "an export was damaged")
    for step in (_open_snapshot, _rewrite_workspace, _export):
        step(backend, folder)
    gc.collect()


def _attempt(step, backend, folder):
    try:
        step(backend, folder)
    except _Lost:
        return "sandbox_lost"
    except hutch.HutchError as error:
        expect(not isinstance(error, hutch.PolicyError), f"the caller was blamed: {error}")
        message = re.sub(r"\B'[^']*'|\b[0-9a-f]{12,}", "_", str(error))
        return f"{type(error).__name__}: {' '.join(message.split())}"
    except _NoRoom as error:
        return f"OSError from a file operation: {error}"
    return "ok"


class _Lost(Exception):
    """A result, which no grader could take for a wrong answer."""


class _NoRoom(Exception):
    pass


@contextlib.contextmanager
def _file_operation():
    """These raise the built-in errors, as `open` does."""
    try:
        yield
    except OSError as error:
        if error.errno not in _OUT_OF_ROOM:
            raise
        raise _NoRoom(error.strerror) from error


def _in_workspace(backend):
    if backend == "wasm":  # which keeps none
        return hutch.Sandbox(backend=backend, files={"kept": _KEPT})
    return hutch.Sandbox(backend=backend, workspace=workspace_name("kept"))


def _echo(run, backend):
    word = os.urandom(6).hex()
    if backend == "wasm":  # QuickJS compiles in a second or two, and CPython in half a minute
        result = run(f"setTimeout(() => console.log('{word}'), 30)", "node", timeout=PATIENCE)
    else:
        result = run(f"import time; time.sleep(0.03); print('{word}')", timeout=PATIENCE)
    _expect_output(result, word)


def _expect_output(result, printed):
    if result.status == "sandbox_lost":
        raise _Lost
    expect(result.ok and result.stdout == f"{printed}\n", f"a wrong result: {result.to_dict()}")


def _run(backend, folder):
    _echo(lambda *code, **limits: hutch.run(*code, backend=backend, **limits), backend)
    for _ in range(_RUNS_IN_A_ROW if backend in WITH_SLOTS else 0):  # a renewal follows each
        _expect_output(hutch.run(_LOOK_AND_PLANT, backend=backend, timeout=PATIENCE), ["main.py"])


def _open_snapshot(backend, folder):
    with _file_operation():
        box = hutch.Sandbox(backend=backend, snapshot=folder / "state.tar")
    with box:
        _echo(box.run, backend)
        expect(box.files.read_text("kept") == _KEPT, "a snapshot was damaged")


def _rewrite_workspace(backend, folder):
    with _in_workspace(backend) as box:
        expect(box.files.read_text("kept") == _KEPT, "a workspace was damaged")
        with _file_operation():
            box.files.write("kept", _KEPT)
            box.snapshot(folder / "state.tar")
        _echo(box.run, backend)


def _export(backend, folder):
    if backend == "wasm":
        return
    with _file_operation():
        hutch.workspaces.export(workspace_name("kept"), folder / "export.tar", backend=backend)


STEPS = (_run, _rewrite_workspace, _run, _open_snapshot, _export)
