"""Judging the corpus in batches, on every core. Each sample checks every verdict."""

import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import corpus
import peers
import probes
import secluded
from harness import Benchmark, Missing, Target, timed, verify

import hutch

_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
_LOOKS = 10  # at the memory, in each tenth of the long batch
_COMMON_IMPORTS = ("collections", "functools", "itertools", "math", "re", "typing")


def workload(quick):
    """How many programs, and how many rounds."""
    return (20, 1) if quick else (300, 3)


def benchmarks(quick):
    size, rounds = workload(quick)
    long = 200 if quick else 100_000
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
        Benchmark(
            "batch-long",
            f"one batch of {long:,} jobs, against its first {long // 10:,}",
            {"hutch": partial(endurance, long)},
            [Target(1.1)],
            rounds=1,
            warm_ups=0,
            unit="x",
            note="The larger of two ratios: the time a job, and the most memory that the caller "
            "and its helpers held. Both go to stderr. Each job has one case.",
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
    peers.require_backend(peers.BACKEND)
    programs = [each for each in corpus.programs() if len(each.cases) == 1]
    first = count // 10
    sum(_judged(programs, 20))

    def sample():
        start, most, figures = time.perf_counter(), 0, []
        for done, _ in enumerate(_judged(programs, count), 1):
            if done % (first // _LOOKS) == 0:
                most = max(most, probes.proportional_size(probes.family()) / probes.MIB)
            if done in (first, count):
                each = (time.perf_counter() - start) * 1000 / done
                figures.append((each, most))
                print(f"{done:>9,} jobs: {each:.2f} ms a job, {most:.1f} MiB", flush=True)
        return max(whole / part for part, whole in zip(*figures, strict=True))

    yield sample
