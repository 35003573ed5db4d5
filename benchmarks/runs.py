"""One run, each in a fresh sandbox on `native` (or what HUTCH_BACKEND names) and on `landlock`."""

import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import peers
from harness import Benchmark, Target, timed, verify

import hutch

_RUNNERS = {
    "subprocess": peers.with_subprocess,
    **{name: partial(peers.with_hutch, backend=each) for name, each in peers.BACKENDS.items()},
    "bubblewrap": peers.with_bubblewrap,
    "sandlock run": peers.with_sandlock,
    "sandlock fork": peers.with_sandlock_fork,
}
_SANDBOXING_PEERS = ("bubblewrap", "sandlock run", "sandlock fork")
_BATCHED = "sandlock fork, batched"
_BATCH = 50

_PANDAS = """\
import pandas as pd
frame = pd.DataFrame({"key": ["a", "b"] * 50, "value": range(100)})
print(frame.groupby("key")["value"].sum().to_dict())
"""
_COMPUTE = """\
import time
def work():
    total = 0
    for n in range(100_000):
        total += n * n % 7
    return total
laps, end = 0, time.monotonic() + {seconds}
while time.monotonic() < end:
    total = work()
    laps += 1
print(laps, total)
"""
_FLOOD = """\
import sys
for _ in range({mebibytes}):
    sys.stdout.buffer.write(b"x" * 2**20)
"""


def benchmarks(quick):
    count, seconds, mebibytes = (_BATCH, 0.3, 32) if quick else (1000, 5, 1024)
    rounds = 2 if quick else 5
    return [
        Benchmark(
            "paced",
            "print(1), 100 ms apart",
            _for_each_runner(one_run, "print(1)", b"1\n"),
            [Target(0.1, "subprocess")],
            rounds=rounds,
            calls=2 * rounds,
            gap=0.1,
            warm_ups=2,
            **peers.BOTH,
        ),
        Benchmark(
            "back-to-back",
            f"print(1), {count:,} back to back, teardown included",
            _for_each_runner(in_a_row, count) | {_BATCHED: partial(batched, count)},
            [Target(0.5, "subprocess"), *(Target(1, p, strictly=True) for p in _SANDBOXING_PEERS)],
            rounds=1 if quick else 3,
            warm_ups=0,
            unit="ms a run",
            note=f"The batched row is for reference: it runs {_BATCH} clones of one function side "
            "by side and merges their output, where the others wait for each result.",
            once=[*_SANDBOXING_PEERS, _BATCHED],
            **peers.BOTH,
        ),
        Benchmark(
            "pandas",
            "a small pandas script, 100 ms apart",
            _for_each_runner(one_run, _PANDAS, b"{'a': 2450, 'b': 2500}\n", preload=("pandas",)),
            [Target(1 / 20, "subprocess")],
            rounds=rounds,
            calls=1 if quick else 2,
            gap=0.1,
            note='hutch has preload=["pandas"]. The caller of sandlock fork has imported it.',
            **peers.BOTH,
        ),
        Benchmark(
            "command-line",
            "hutch run -c 'print(1)' as a whole process",
            {"python -c": partial(whole_process, sys.executable), **peers.on_both(command_line)},
            [Target(10, "python -c")],
            rounds=rounds,
            calls=6,
            gap=0.1,
            **peers.BOTH,
        ),
        Benchmark(
            "computation",
            f"{seconds} seconds of pure computation",
            {
                name: partial(computing, _RUNNERS[name], seconds)
                for name in ("subprocess", *peers.BACKENDS)
            },
            [Target(1.03, "subprocess")],
            rounds=1 if quick else 3,
            warm_ups=0,
            unit="ms a lap",
            note="The whole call's time, over the laps of a fixed loop that it got through.",
            **peers.BOTH,
        ),
        Benchmark(
            "output",
            f"the caller's peak growth over {mebibytes:,} MiB of output",
            peers.on_both(flooded, mebibytes),
            [Target(20, strictly=True)],
            rounds=1,
            warm_ups=0,
            unit="MiB",
            **peers.BOTH,
        ),
    ]


def _for_each_runner(contender, *args, **options):
    return {name: partial(contender, each, *args, **options) for name, each in _RUNNERS.items()}


def one_run(runner, code, expected, preload=()):
    run = runner(preload)
    yield lambda: timed(lambda: run(code), expected)


def in_a_row(runner, count):
    run = runner()
    run("pass")
    is_hutch = getattr(runner, "func", None) is peers.with_hutch
    settle = _probes().await_teardown if is_hutch else lambda: None

    def work():
        outputs = [run("print(1)") for _ in range(count)]
        settle()
        return outputs

    yield lambda: timed(work, [b"1\n"] * count) / count


def batched(count):
    run = peers.with_sandlock_fork(clones=_BATCH)
    run("pass")

    def work():
        return b"".join(run("print(1)") for _ in range(count // _BATCH))

    yield lambda: timed(work, b"1\n" * count) / count


def whole_process(*command):
    yield lambda: timed(lambda: peers.output_of([*command, "-c", "print(1)"]), b"1\n")


def command_line(backend):
    peers.require_backend(backend)
    os.environ["HUTCH_BACKEND"] = backend
    yield from whole_process(Path(sys.prefix, "bin", "hutch"), "run")


def computing(runner, seconds):
    run = runner()
    run("pass")

    def sample():
        start = time.perf_counter()
        output = run(_COMPUTE.format(seconds=seconds))
        elapsed = time.perf_counter() - start
        laps, total = map(int, output.split())
        verify(total, sum(n * n % 7 for n in range(100_000)))
        return elapsed * 1000 / laps

    yield sample


def flooded(mebibytes, backend):
    probes = _probes()
    peers.with_hutch(backend=backend)("pass")
    before = probes.memory_field("/proc/self/status", "VmRSS")

    def sample():
        output = hutch.run(_FLOOD.format(mebibytes=mebibytes), backend=backend).check().stdout
        peak = probes.memory_field("/proc/self/status", "VmHWM")
        cut = int(re.search(r"(\d+) bytes cut", output)[1])
        verify(output.count("x") + cut, mebibytes * probes.MIB)
        return (peak - before) / probes.MIB

    yield sample


def _probes():
    """Loading hutch's machinery into a peer's process would make that dearer to fork."""
    import probes

    return probes
