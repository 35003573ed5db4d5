"""What one more case costs when `hutch.judge` tries a C++ program, against the bare program."""

import os
import shutil
import subprocess
import time
from functools import partial

import peers
import probes
from cpu_time import meter
from harness import Benchmark, Mean, Missing, verify

import hutch

# With <iostream>, loading the library would double the bare program's time, and flatter hutch.
_SOURCE = r"""
#include <cstdio>
int main() {
    long a, b;
    if (std::scanf("%ld %ld", &a, &b) != 2) return 1;
    std::printf("%ld\n", a + b);
}
"""


def benchmarks(quick):
    count = 20 if quick else 200
    return [
        Benchmark(
            "cpp-case",
            f"a case of a compiled C++ program, {count} in a row, teardown included",
            {
                "bare program": partial(by_command, peers.command_on_host, count),
                **peers.on_all(judged, count),
                "bubblewrap": partial(by_command, peers.command_in_bubblewrap, count // 4),
                "sandlock run": partial(by_command, peers.command_in_sandlock, count // 4),
            },
            peers.targets(3, "bare program"),
            rounds=1 if quick else 3,
            warm_ups=0,
            unit="ms a case",
            note="It adds two numbers from stdin. hutch's clocks start once the program has been "
            "compiled and has passed one further case.",
        )
    ]


def _cases(count):
    return [
        (f"{number} {number * number}\n", f"{number + number * number}\n")
        for number in range(count)
    ]


def _compiler():
    (command,) = (each.compile for each in hutch.languages() if each.name == "cpp")
    if not shutil.which(command[0]):
        raise Missing(f"{command[0]} is not on PATH")
    return command


def by_command(runner, count):
    paths = {"script": os.path.abspath("add.cpp"), "binary": os.path.abspath("add")}
    with open(paths["script"], "w") as file:
        file.write(_SOURCE)
    subprocess.run([word.format(**paths) for word in _compiler()], check=True)
    run, cases = runner(), [(given.encode(), wanted.encode()) for given, wanted in _cases(count)]
    run([paths["binary"]], b"0 0")

    def sample():
        start = time.perf_counter()
        for given, wanted in cases:
            verify(run([paths["binary"]], given), wanted)
        return Mean(1000 * (time.perf_counter() - start), count)

    yield sample


def judged(count, backend):
    peers.require_backend(backend)
    _compiler()
    starts = []

    def start_clocks(answer, expected):
        meter.resume()
        starts.append(time.perf_counter())
        return answer == expected

    cases = [hutch.Case(stdin="0 0", expected="0\n", compare=start_clocks)]
    cases += [hutch.Case(stdin=given, expected=wanted) for given, wanted in _cases(count)]

    def sample():
        meter.pause()
        judgement = hutch.judge(_SOURCE, cases, "cpp", backend=backend)
        end = probes.await_teardown()
        verify((judgement.verdict, judgement.passed_count), ("accepted", count + 1))
        return Mean(1000 * (end - starts.pop()), count)

    yield sample
