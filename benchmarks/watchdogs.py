"""What the watchdogs cost while a sandbox sleeps, and as its files grow in number."""

import contextlib
import time
from functools import partial

import peers
import probes
from harness import Benchmark, Target, timed, verify

import hutch

_TIME_TO_FALL_IDLE = 1


def benchmarks(quick):
    boxes, files, seconds = (2, 200, 1) if quick else (8, 2000, 30)
    sleepers = peers.on_all(sleeping, boxes, files, seconds)
    few, many, writers, targets = files // 10, files, {}, []
    for name, backend in peers.BACKENDS.items():
        base, subject = f"{name}, {few:,}", f"{name}, {many:,}"
        writers |= {base: partial(writing, few, backend), subject: partial(writing, many, backend)}
        targets.append(Target(12, base, subjects=[subject]))
    return [
        Benchmark(
            "sleeping",
            f"{boxes} sandboxes with {files:,} files each, in sleep, under workstation",
            sleepers,
            [Target(3, strictly=True, subjects=list(sleepers))],
            rounds=1,
            warm_ups=0,
            unit="% of a core",
            note=f"The caller and all of its descendants, over {seconds} s.",
        ),
        Benchmark(
            "many-writes",
            f"{many:,} calls of files.write on a watched disk, against {few:,}",
            writers,
            targets,
            rounds=1 if quick else 5,
        ),
    ]


def sleeping(count, files, seconds, backend):
    peers.require_backend(backend)
    tree = {f"folder{number % 20}/file{number}": "x" for number in range(files)}

    def sample():
        with contextlib.ExitStack() as stack:
            sleepers = []
            for _ in range(count):
                box = hutch.Sandbox(backend=backend, policy="workstation", files=tree)
                sleepers.append(stack.enter_context(box).spawn("sleep 60"))
            time.sleep(_TIME_TO_FALL_IDLE)
            pids = probes.family()
            before, start = _cpu_time(pids), time.perf_counter()
            time.sleep(seconds)
            used, elapsed = _cpu_time(pids) - before, time.perf_counter() - start
            verify(set(probes.family()) <= set(pids), True)  # or a process went uncounted
            verify([each.poll() for each in sleepers], [None] * count)
        return 100 * used / elapsed

    yield sample


def _cpu_time(pids):
    """From each one's own clock, which Linux numbers so. /proc counts only whole ticks."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def writing(count, backend):
    peers.require_backend(backend)

    def write_all(box):
        for number in range(count):
            box.files.write(f"file{number}", "x")

    def sample():
        with hutch.Sandbox(backend=backend, disk="300m") as box:  # too large to be kept in memory
            elapsed = timed(lambda: write_all(box), None)
            verify(len(box.files.list()), count)
        return elapsed

    yield sample
