"""One run, each in a fresh sandbox on `native` (or what HUTCH_BACKEND names) and on `landlock`."""

import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import peers
import probes
from harness import Benchmark, Mean, Target, timed, verify

import hutch

_BATCHED = "sandlock fork, batched"
_BATCH = 50
_FLOOR = "bare fork"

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
    count, few, seconds, mebibytes = (_BATCH, 10, 0.3, 32) if quick else (1000, 100, 5, 1024)
    rounds = 2 if quick else 4
    one = partial(one_run, "print(1)", b"1\n", ())
    pandas = partial(one_run, _PANDAS, b"{'a': 2450, 'b': 2500}\n", ("pandas",))
    return [
        Benchmark(
            "paced",
            "print(1), 100 ms apart",
            {
                "subprocess": partial(one, peers.with_subprocess),
                **peers.on_all(_with_hutch, one),
                _FLOOR: partial(one, peers.with_bare_fork),
                "sandlock fork": partial(one, peers.with_sandlock_fork),
                "bubblewrap": partial(one, peers.with_bubblewrap),
            },
            peers.targets(0.08, "subprocess"),
            rounds=rounds,
            calls=2 if quick else 10,
            gap=0.1,
            warm_ups=2,
            once=["sandlock fork", "bubblewrap"],
        ),
        Benchmark(
            "back-to-back",
            f"print(1), {count:,} back to back, teardown included",
            {
                "subprocess": partial(in_a_row, 2 * few, peers.with_subprocess),
                **peers.on_all(_with_hutch, partial(in_a_row, count)),
                _FLOOR: partial(in_a_row, count // 2, peers.with_bare_fork),
                "sandlock fork": partial(in_a_row, few, peers.with_sandlock_fork),
                _BATCHED: partial(batched, count),
            },
            [*peers.targets(0.25, "subprocess"), Target(1, "sandlock fork", strictly=True)],
            rounds=1 if quick else 3,
            warm_ups=0,
            unit="ms a run",
            note="Those that leave no work behind do fewer in a row. The batched row runs "
            f"{_BATCH} clones side by side and merges their output; the others wait for each.",
            once=["sandlock fork", _BATCHED],
        ),
        Benchmark(
            "pandas",
            "a small pandas script, 100 ms apart",
            {
                "subprocess": partial(pandas, peers.with_subprocess),
                **peers.on_all(_with_hutch, pandas),
                _FLOOR: partial(pandas, peers.with_bare_fork),
                "sandlock fork": partial(pandas, peers.with_sandlock_fork),
            },
            peers.targets(0.025, "subprocess"),
            rounds=rounds,
            calls=1 if quick else 3,
            gap=0.1,
            note='hutch has preload=["pandas"]. The parents of the other forks have imported it.',
        ),
        Benchmark(
            "command-line",
            "hutch run -c 'print(1)' as a whole process",
            {
                "python -c": partial(one, peers.with_subprocess),
                **peers.on_all(command_line),
                "bubblewrap": partial(one, peers.with_bubblewrap),
            },
            peers.targets(7, "python -c"),
            rounds=rounds,
            calls=rounds,
            gap=0.1,
        ),
        Benchmark(
            "computation",
            f"{seconds} seconds of pure computation",
            {
                "subprocess": partial(computing, seconds, peers.with_subprocess),
                **peers.on_both(_with_hutch, partial(computing, seconds)),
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


def _with_hutch(contender, backend):
    return contender(partial(peers.with_hutch, backend=backend))


def one_run(code, expected, preload, runner):
    run = runner(preload)
    yield lambda: timed(lambda: run(code), expected)


def in_a_row(count, runner):
    run = runner()
    run("pass")

    def sample():
        start = time.perf_counter()
        outputs = [run("print(1)") for _ in range(count)]
        end = probes.await_teardown()
        verify(outputs, [b"1\n"] * count)
        return Mean(1000 * (end - start), count)

    yield sample


def batched(count):
    run = peers.side_by_side_in_sandlock()
    run(["pass"])

    def work():
        return b"".join(run(["print(1)"] * _BATCH) for _ in range(count // _BATCH))

    yield lambda: timed(work, b"1\n" * count, count)


def command_line(backend):
    peers.require_backend(backend)
    os.environ["HUTCH_BACKEND"] = backend
    command = [Path(sys.prefix, "bin", "hutch"), "run", "-c", "print(1)"]
    yield lambda: timed(lambda: peers.output_of(command), b"1\n")


def computing(seconds, runner):
    run = runner()
    run("pass")

    def sample():
        start = time.perf_counter()
        output = run(_COMPUTE.format(seconds=seconds))
        elapsed = time.perf_counter() - start
        laps, total = map(int, output.split())
        verify(total, sum(n * n % 7 for n in range(100_000)))
        return Mean(elapsed * 1000, laps)

    yield sample


def flooded(mebibytes, backend):
    peers.with_hutch(backend=backend)("pass")
    before = probes.memory_field("/proc/self/status", "VmRSS")

    def sample():
        output = hutch.run(_FLOOD.format(mebibytes=mebibytes), backend=backend).check().stdout
        peak = probes.memory_field("/proc/self/status", "VmHWM")
        cut = int(re.search(r"(\d+) bytes cut", output)[1])
        verify(output.count("x") + cut, mebibytes * probes.MIB)
        return (peak - before) / probes.MIB

    yield sample
