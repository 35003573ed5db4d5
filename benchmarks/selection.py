"""What `backend="auto"` costs, over naming the backend that it arrives at."""

import statistics
import sys
from functools import partial

import peers
from harness import Benchmark, Target

# As on stock Ubuntu, so that `auto` must pass over `native` and `bubblewrap`.
_WITHOUT_USER_NAMESPACES = """\
import os, sys
from hutch._os import namespaces
namespaces.enter_user_namespace(0, (1000, 1000))
namespaces.write_setting("/proc/sys/user/max_user_namespaces", "0")
os.execv(sys.argv[1], sys.argv[1:])
"""
_TIMED_RUNS = """\
import sys, time
import hutch
expected, *choices = sys.argv[1:]
for choice in choices:
    start = time.perf_counter()
    result = hutch.run("print(1)", backend=choice)
    print(time.perf_counter() - start)
    assert (result.backend, result.stdout) == (expected, "1\\n"), result
    time.sleep(0.02)
"""
_PREFIXES = {"native": [], "landlock": [sys.executable, "-c", _WITHOUT_USER_NAMESPACES]}


def benchmarks(quick):
    shared = {"rounds": 1 if quick else 5, "unit": "ms added", **peers.BOTH}
    return [
        Benchmark(
            "auto-first",
            "choosing a backend, in a process's first run",
            _on_both(first_run),
            [Target(50, strictly=True)],
            calls=1 if quick else 4,
            note="For the landlock row, user namespaces are blocked.",
            **shared,
        ),
        Benchmark(
            "auto-later",
            "choosing a backend, in later runs",
            _on_both(later_runs, 3 if quick else 25),
            [],
            warm_ups=0,
            **shared,
        ),
    ]


def _on_both(contender, *args):
    return {
        "hutch": partial(contender, *args, "native"),
        "hutch, landlock": partial(contender, *args, "landlock"),
    }


def _milliseconds(backend, choices):
    """Of one run for each choice, all in one new process."""
    command = [*_PREFIXES[backend], sys.executable, "-c", _TIMED_RUNS, backend, *choices]
    return [1000 * float(seconds) for seconds in peers.output_of(command).split()]


def first_run(backend):
    peers.require_backend(backend)
    yield lambda: _milliseconds(backend, ["auto"])[0] - _milliseconds(backend, [backend])[0]


def later_runs(pairs, backend):
    peers.require_backend(backend)

    def sample():
        times = _milliseconds(backend, ["auto", backend] * (1 + pairs))[2:]
        return statistics.median(times[::2]) - statistics.median(times[1::2])

    yield sample
