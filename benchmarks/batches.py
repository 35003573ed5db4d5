"""Judging the corpus in batches, on every core. Each sample checks every verdict.

Run by itself, this compares 100,000 jobs with 10,000, which takes too long to go with the rest.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import corpus
import environment
import peers
import secluded
from harness import Benchmark, Missing, Target, timed, verify

import hutch

_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
_LOOKS = 20
_COMMON_IMPORTS = ("collections", "functools", "itertools", "math", "re", "typing")


def benchmarks(quick):
    size, rounds = (20, 1) if quick else (300, 3)
    return [
        Benchmark(
            "batch",
            f"{size} programs with tests, on {_CORES} cores",
            {
                "subprocess pool": partial(uncontained, size),
                "hutch": partial(batch, size),
                "hutch, preloaded": partial(batch, size, preload=_COMMON_IMPORTS),
            },
            [Target(1 / 1.5, "subprocess pool")],
            rounds=rounds,
            unit="ms a job",
            note="Both start one program for each case. The last row preloads "
            f"{', '.join(_COMMON_IMPORTS)}.",
        ),
        Benchmark(
            "batch-ray",
            f"{size} programs with tests, on a Ray of one node",
            {"local": partial(batch, size), "hutch": partial(on_ray, size)},
            [Target(1 / 0.7, "local")],
            rounds=rounds,
            unit="ms a job",
            note="Ray is running already, and idles through the local turns. Its workers are past "
            "their first jobs.",
        ),
    ]


def uncontained(size):
    programs = corpus.programs(size)
    verdicts = [program.verdict for program in programs]
    with ThreadPoolExecutor(_CORES) as pool:

        def work():
            return list(pool.map(corpus.judge_uncontained, programs))

        yield lambda: timed(work, verdicts) / size


def _judged(programs, count, **options):
    """Judge the programs over and over, and yield as each verdict is found right."""
    drawn = itertools.islice(itertools.cycle(programs), count)
    jobs = (hutch.Job(each.code, id=each.verdict, cases=each.cases) for each in drawn)
    for outcome in hutch.run_many(jobs, backend=peers.BACKEND, **options):
        verify(outcome.judgement.verdict, outcome.job.id)
        yield 1


def batch(size, **options):
    peers.require_backend(peers.BACKEND)
    programs = corpus.programs(size)
    yield lambda: timed(lambda: sum(_judged(programs, size, **options)), size) / size


def on_ray(size):
    if not find_spec("ray"):
        raise Missing("ray is not installed")
    try:
        secluded.seclude()
    except OSError as error:
        raise Missing(str(error)) from None
    import ray

    programs, first = corpus.programs(size), 10 * _CORES

    def sample():
        done = _judged(programs, first + size, executor="ray")
        verify(sum(itertools.islice(done, first)), first)
        return timed(lambda: sum(done), size) / size

    with secluded.ray_cluster(_CORES) as cluster:
        ray.init(cluster.address, logging_level="ERROR")
        yield sample


def endurance(count):
    """Milliseconds a job, and the most MiB that the caller and its helpers held at any look."""
    import probes

    programs, most = corpus.programs(), 0
    sum(_judged(programs, 20))
    start = time.perf_counter()
    for done, _ in enumerate(_judged(programs, count), 1):
        if done % (count // _LOOKS) == 0:
            most = max(most, probes.proportional_size(probes.family()))
    return (time.perf_counter() - start) * 1000 / count, most / probes.MIB


def main():
    parser = argparse.ArgumentParser(description="Compare a batch of 100,000 jobs with 10,000.")
    parser.add_argument("--quick", action="store_true", help="a smoke test, with small batches")
    counts = (40, 400) if parser.parse_args().quick else (10_000, 100_000)
    environment.enter(__file__)
    figures = []
    for count in counts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            figures.append(fresh.submit(endurance, count).result())
        print("{:>8,} jobs {:8.2f} ms a job {:8.1f} MiB".format(count, *figures[-1]), flush=True)
    time_ratio, memory_ratio = (large / small for small, large in zip(*figures, strict=True))
    print(f"        ratio {time_ratio:8.3f}          {memory_ratio:8.3f}     (targets: 0.9 to 1.1)")


if __name__ == "__main__":
    main()
