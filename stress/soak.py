"""Soak a backend with mixed runs and random cancels. Fails on a wrong result, or on any growth.

    python stress/soak.py native
    python stress/soak.py docker --runs 50 --sandboxes 5 --seed 7

Run it as root. `docker` needs tests/backends/docker/build-images.
"""

import argparse
import ctypes
import gc
import math
import random
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import soak_mix
from enclosure import MEMORY, PATIENCE, WITH_SLOTS, Enclosure, Failure, expect, listing

SIZES = {
    "native": {"runs": 20_000, "sandboxes": 2_000, "each": 40},
    "landlock": {"runs": 20_000, "sandboxes": 2_000, "each": 40},
    "docker": {"runs": 900, "sandboxes": 100, "each": 10},
}
# The allocator keeps some of what was freed. Over 100,000 runs these are 42 and 5 bytes a run.
SLACK_KIB = dict(zip(MEMORY, (4096, 512), strict=True))
WRONG = "wrong"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend", choices=SIZES)
    parser.add_argument("--runs", type=int, help="each in a fresh sandbox")
    parser.add_argument("--sandboxes", type=int, help="lasting ones")
    parser.add_argument("--each", type=int, help="runs in each lasting sandbox")
    parser.add_argument("--rounds", type=int, default=20, help="a census follows each")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--minutes", type=float, help="start no round after this")
    given = parser.parse_args()
    options = {name: value for name, value in vars(given).items() if value is not None}
    try:
        with Enclosure(given.backend) as enclosure:
            soak(enclosure, **SIZES[options.pop("backend")] | options)
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")


def soak(enclosure, runs, sandboxes, each, rounds, threads=4, seed=1, minutes=math.inf):
    """The first round warms up. No later one may end with more held than that did."""
    began, seen, allowed, growth = time.monotonic(), Counter(), {}, None
    nothing, slots = enclosure.census(), 0
    enclosure.start_caller()
    for number in range(rounds):
        seeds = [
            [f"{seed} {kind} {index}" for index in range(number, count, rounds)]
            for kind, count in (("run", runs), ("sandbox", sandboxes))
        ]
        patience = 3 * PATIENCE + len(seeds[0]) + each * len(seeds[1])
        seen += enclosure.call(one_round, *seeds, each, threads, patience=patience)
        slots += enclosure.end_slots()
        seen += enclosure.call(end_round, patience=3 * PATIENCE)
        try:
            held = enclosure.expect_at_most(allowed)
        except Failure as failure:  # the later rounds show whether it goes on growing
            print(failure, file=sys.stderr)
            held, allowed, growth = enclosure.census(), {}, growth or failure
        allowed = allowed or {kind: held[kind] + SLACK_KIB.get(kind, 0) for kind in held}
        print(f"round {number + 1}, {seen.total()} runs: {listing(held)}", flush=True)
        if time.monotonic() - began > 60 * minutes:
            break
    enclosure.kill_caller()
    print(f"with the caller killed: {listing(enclosure.expect_at_most(nothing))}")
    print(f"results: {listing(dict(seen.most_common()))}")
    expect(not growth, growth)
    expect(slots or not runs or enclosure.name not in WITH_SLOTS, "no slot was kept")
    expect(not seen[WRONG], f"{seen[WRONG]} steps went wrong")
    cpu = enclosure.cpu_seconds()
    print(f"passed in {time.monotonic() - began:.0f} s" + (f", {cpu:.0f} s of CPU" if cpu else ""))


def one_round(backend, run_seeds, sandbox_seeds, each, threads):
    steps = [partial(soak_mix.one_run, backend, seed) for seed in run_seeds]
    steps += [partial(soak_mix.one_sandbox, backend, seed, each) for seed in sandbox_seeds]
    random.Random(0).shuffle(steps)
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(_take, steps), Counter())


def end_round(backend):
    seen = _take(partial(soak_mix.everything_once, backend, "once"))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or glibc keeps freed pages, in an arena for each thread
    return seen


def _take(step):
    try:
        return step()
    except Exception:
        print(f"The step with seed {step.args[1]!r}:", traceback.format_exc(), file=sys.stderr)
        return Counter([WRONG])


if __name__ == "__main__":
    main()
