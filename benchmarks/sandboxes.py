"""Sandboxes that last, on `native` (or what HUTCH_BACKEND names) and on `landlock`."""

import contextlib
import hashlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import peers
import probes
from cpu_time import meter
from harness import Benchmark, Target, timed, verify
from probes import MIB

import hutch

_DIGEST_TREE = "cd {} && find . -type f | LC_ALL=C sort | xargs cat | sha256sum"
_MOST_PROCESSES = 900  # however far off the target hutch is, the machine must not suffer
_MOST_MEMORY = 1536 * MIB


def benchmarks(quick):
    mebibytes, files, boxes, seconds = (8, 200, 10, 1) if quick else (100, 5000, 200, 5)
    rounds, calls = (2, 10) if quick else (6, 40)
    repeated = {"rounds": rounds, **peers.BOTH}
    once = {"rounds": 1, "warm_ups": 0, **peers.BOTH}
    return [
        Benchmark(
            "exec",
            'box.exec(["true"]), back to back',
            {
                "subprocess": partial(on_host, "true"),
                **peers.on_all(exec_true),
                "bubblewrap": partial(true_in, peers.command_in_bubblewrap),
                "sandlock run": partial(true_in, peers.command_in_sandlock),
            },
            peers.targets(1.8, "subprocess"),
            rounds=rounds,
            calls=calls,
            warm_ups=5,
            note="The peers keep no sandbox open, so they make one for each command.",
            once=["bubblewrap", "sandlock run"],
        ),
        Benchmark(
            "exec-paced",
            'box.exec(["true"]), 20 ms apart',
            {"subprocess": partial(on_host, "true"), **peers.on_both(exec_true)},
            [Target(2.5, "subprocess")],
            calls=calls,
            gap=0.02,
            warm_ups=5,
            note="The gap lets the next command's process be prepared.",
            **repeated,
        ),
        Benchmark(
            "open-close",
            "opening and closing a sandbox, back to back",
            {
                "python -c pass": partial(on_host, sys.executable, "-c", "pass"),
                **peers.on_both(open_and_close),
            },
            [Target(1, "python -c pass")],
            calls=calls,
            warm_ups=5,
            **repeated,
        ),
        Benchmark(
            "transfer",
            f"writing and reading back {mebibytes} MiB",
            {"cat": partial(through_cat, mebibytes), **peers.on_both(through_files, mebibytes)},
            [Target(2, "cat")],
            note='hutch has disk="128m". The pipe through cat is written and read at once.',
            **repeated,
        ),
        Benchmark(
            "upload",
            f"uploading {files:,} files of 1 KiB",
            {"cp -r": partial(copying, files), **peers.on_both(uploading, files)},
            [Target(3, "cp -r")],
            note="cp writes to /dev/shm, as native's disk is in memory too. Landlock's is not.",
            **repeated,
        ),
        Benchmark(
            "idle-memory",
            f"{boxes} idle sandboxes, each having run a command",
            peers.on_both(idle_memory, boxes),
            [Target(5, strictly=True)],
            unit="MiB each",
            note="Proportional set size: all of hutch's processes, and the caller's growth.",
            **once,
        ),
        Benchmark(
            "idle-polling",
            f"{boxes} idle sandboxes, for {seconds} s",
            peers.on_both(idle_wake_ups, boxes, seconds),
            [Target(0)],
            unit="wake-ups",
            note="Context switches of all of hutch's threads and processes.",
            **once,
        ),
    ]


def on_host(*command):
    yield lambda: timed(lambda: subprocess.run(command).returncode, 0)


def true_in(runner):
    run, command = runner(), [shutil.which("true")]
    yield lambda: timed(lambda: run(command), b"")


def exec_true(backend):
    peers.require_backend(backend)
    with hutch.Sandbox(backend=backend) as box:
        yield lambda: timed(lambda: box.exec(["true"]).status, "ok")


def open_and_close(backend):
    peers.require_backend(backend)

    def work():
        with hutch.Sandbox(backend=backend) as box:
            pass
        return box.backend, box.closed

    yield lambda: timed(work, (backend, True))


def through_cat(mebibytes):
    data = os.urandom(mebibytes * MIB)

    def feed(pipe):
        with pipe:
            pipe.write(data)

    def work():  # communicate() writes 4 KiB at a time, which would flatter hutch
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
            threading.Thread(target=feed, args=(cat.stdin,)).start()
            return cat.stdout.read(len(data) + 1)

    yield lambda: timed(work, data)


def through_files(mebibytes, backend):
    peers.require_backend(backend)
    data = os.urandom(mebibytes * MIB)

    def work():
        box.files.write("data", data)
        return box.files.read_bytes("data")

    def sample():
        elapsed = timed(work, data)
        with meter.paused():
            box.files.remove("data")
        return elapsed

    with hutch.Sandbox(backend=backend, disk="128m") as box:
        yield sample


def _make_tree(count):
    """Fill ./tree, a hundred files to a folder, and return the digest of them all."""
    digest = hashlib.sha256()
    for number in range(count):
        path = Path(f"tree/{number // 100:03}/{number:05}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content := os.urandom(1024))
        digest.update(content)
    return f"{digest.hexdigest()}  -\n".encode()


def copying(count):
    digest = _make_tree(count)

    def sample():
        elapsed = timed(lambda: subprocess.run(["cp", "-r", "tree", copy]).returncode, 0)
        with meter.paused():
            verify(peers.output_of(["sh", "-c", _DIGEST_TREE.format(copy)]), digest)
            shutil.rmtree(copy)
        return elapsed

    with tempfile.TemporaryDirectory(prefix="hutch-benchmark-", dir="/dev/shm") as folder:
        copy = f"{folder}/copy"
        yield sample


def uploading(count, backend):
    peers.require_backend(backend)
    digest = _make_tree(count)

    def sample():
        elapsed = timed(lambda: box.files.upload("tree", "copy"), None)
        with meter.paused():
            verify(box.exec(_DIGEST_TREE.format("copy")).stdout_bytes, digest)
            box.files.remove("copy")
        return elapsed

    with hutch.Sandbox(backend=backend) as box:
        yield sample


@contextlib.contextmanager
def _idle(count, backend):
    """Yield the ids of every process that keeps `count` sandboxes open."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    peers.require_backend(backend)
    with contextlib.ExitStack() as stack:
        boxes = []
        while len(boxes) < count:
            boxes.append(stack.enter_context(hutch.Sandbox(backend=backend)))
            boxes[-1].exec(["true"]).check()
            if len(boxes) % 20 == 0:
                pids = probes.family()
                if len(pids) > _MOST_PROCESSES or probes.proportional_size(pids) > _MOST_MEMORY:
                    raise RuntimeError(f"{len(boxes)} sandboxes already take too much to go on")
        time.sleep(1)  # for what hutch prepares ahead
        pids = probes.family()
        verify(len(pids) > count, True)  # or the sandboxes are not being counted
        yield pids
        verify({box.exec(["true"]).status for box in boxes}, {"ok"})


def idle_memory(count, backend):
    def sample():
        before = probes.proportional_size([os.getpid()])
        with _idle(count, backend) as pids:
            return (probes.proportional_size(pids) - before) / count / MIB

    yield sample


def idle_wake_ups(count, seconds, backend):
    def sample():
        with _idle(count, backend) as pids:
            before = probes.context_switches(pids)
            time.sleep(seconds)
            after = probes.context_switches(pids)
        return sum(switches - before.get(thread, 0) for thread, switches in after.items())

    yield sample
