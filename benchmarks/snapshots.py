"""Copying a workspace, on `native`, or the backend that HUTCH_BACKEND names."""

import random
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import peers
from cpu_time import meter
from harness import Benchmark, Target, timed, verify
from probes import MIB

import hutch

_DIGEST = "find . -type f | LC_ALL=C sort | xargs sha256sum | sha256sum"


def benchmarks(quick):
    files, mebibytes = (100, 2) if quick else (1000, 20)
    tree = files, mebibytes * MIB // files
    return [
        Benchmark(
            "fork",
            f"fork() with {files:,} files and {mebibytes} MiB",
            {"cp -a": partial(copying, *tree), "hutch": partial(forking, *tree)},
            [Target(3, "cp -a")],
            rounds=2 if quick else 10,
            calls=1 if quick else 3,
            note="cp reads and writes /dev/shm, as the sandboxes' disks are in memory too.",
        )
    ]


def _make_tree(top, count, size):
    content = random.Random(0)
    for number in range(count):
        path = Path(top, f"folder{number % 20}", f"file{number}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.randbytes(size))
    return _digest(top)


def _digest(folder):
    return subprocess.run(["sh", "-c", _DIGEST], cwd=folder, capture_output=True, check=True).stdout


def copying(count, size):
    def sample():
        elapsed = timed(lambda: subprocess.run(["cp", "-a", tree, copy]).returncode, 0)
        with meter.paused():
            verify(_digest(copy), digest)
            shutil.rmtree(copy)
        return elapsed

    with tempfile.TemporaryDirectory(prefix="hutch-benchmark-", dir="/dev/shm") as folder:
        tree, copy = f"{folder}/tree", f"{folder}/copy"
        digest = _make_tree(tree, count, size)
        yield sample


def forking(count, size):
    peers.require_backend(peers.BACKEND)
    digest = _make_tree("tree", count, size)

    def sample():
        copies = []
        elapsed = timed(lambda: copies.append(box.fork()), None)
        with meter.paused(), copies[0] as copy:
            verify(copy.exec(_DIGEST).stdout_bytes, digest)
        return elapsed

    with hutch.Sandbox(backend=peers.BACKEND, files={".": Path("tree")}) as box:
        yield sample
