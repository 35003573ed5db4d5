"""Judge a large batch with hostile programs in it, and check every verdict.

    python benchmarks/gauntlet.py [--jobs 10000] [--serve | --ray [--kill-node]]

It runs in the caller's environment. The exit status is 1 unless each job got exactly one verdict,
the right one. In case the limit under test fails, each hog has a bound of its own: 41 processes,
128 MiB of memory, 16 MiB of disk or a minute.
"""

import argparse
import contextlib
import sys
import time
from collections import Counter

import corpus
import secluded

import hutch

_FORK_BOMB = """\
import os, time
for _ in range(20):  # more than the limit, so that the first process is refused too
    if os.fork() == 0:
        os.fork()
        time.sleep(20)
        os._exit(0)
"""
_MEMORY_HOG = "hoard = [b'x' * 2**20 for _ in range(128)]"
_DISK_HOG = "for n in range(16): open(str(n), 'wb').write(bytes(2**20))"
_LOOP = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
HOSTILE = [
    (_LOOP, {"timeout": 0.3}, "timeout"),
    (_MEMORY_HOG, {"memory": "64m"}, "memory_limit"),
    (_FORK_BOMB, {"processes": 16}, "process_limit"),
    ("import time; time.sleep(60)", {"timeout": 0.3}, "timeout"),
    (_LOOP, {"cpu_time": 0.2}, "cpu_limit"),
    (_DISK_HOG, {"disk": "4m"}, "disk_limit"),
    (
        "for _ in range(10**6): print('y' * 99)",
        {"max_output": "64k", "on_output_limit": "kill"},
        "output_limit",
    ),
    ("import os; os.kill(os.getpid(), 9)", {}, "runtime_error"),
    ("def solve(:", {}, "compile_error"),
]
_CASES = [{"test": "assert solve() == 1"}, {"expected": "1"}, {"call": "solve", "expected": 1}]


def jobs(count, hostile_every):
    """Each job's id is its number and the verdict that it should get."""
    programs = corpus.programs(min(count, 300))
    for number in range(count):
        turn, rest = divmod(number, hostile_every)
        if rest:
            _, code, cases, verdict = programs[number % len(programs)]
            limits = {}
        else:
            lap, which = divmod(turn, len(HOSTILE))
            code, limits, verdict = HOSTILE[which]
            cases = [_CASES[(lap + which) % len(_CASES)]]
        yield hutch.Job(code, id=(number, verdict), cases=cases, **limits)


@contextlib.contextmanager
def _place(args):
    """Yields the options for `run_many`, and what to do a third of the way through."""
    if args.serve:
        import served

        with served.serving() as url:
            yield {"backend": hutch.Remote(url)}, None
    elif args.ray:
        secluded.seclude()
        import ray

        with secluded.ray_cluster(1, 1) as cluster:
            ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)

            def replace_node():
                cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
                secluded.add_node(cluster, 1)

            yield {"executor": "ray"}, args.kill_node and replace_node
    else:
        yield {}, None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--hostile-every", type=int, default=23, metavar="N")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--serve", action="store_true", help="through a server that this starts")
    where.add_argument("--ray", action="store_true", help="on two nodes that this starts, as root")
    parser.add_argument("--kill-node", action="store_true", help="with --ray: kill and replace one")
    args = parser.parse_args()
    if args.kill_node and not args.ray:
        parser.error("--kill-node goes with --ray")

    tally, numbers, mistakes, retried = Counter(), [], 0, 0
    with _place(args) as (options, mishap):
        start = time.perf_counter()
        batch = jobs(args.jobs, args.hostile_every)
        for outcome in hutch.run_many(batch, ordered=False, timeout=10, **options):
            number, expected = outcome.job.id
            verdict = "hutch failed" if outcome.error else outcome.judgement.verdict
            tally[verdict] += 1
            numbers.append(number)
            retried += outcome.attempts > 1
            if verdict != expected:
                mistakes += 1
                print(f"job {number}: expected {expected}, got {outcome.error or outcome.result!r}")
            if len(numbers) % 1000 == 0:
                print(f"{len(numbers):,} done", file=sys.stderr)
            if mishap and len(numbers) == args.jobs // 3:
                mishap()
        elapsed = time.perf_counter() - start
    once_each = sorted(numbers) == list(range(args.jobs))
    print(", ".join(f"{count:,} {verdict}" for verdict, count in tally.most_common()))
    print(f"{len(numbers):,} outcomes in {elapsed:.1f} s: {mistakes} wrong, {retried} retried")
    if not once_each:
        print("some job has no outcome, or several")
    return int(bool(mistakes) or not once_each)


if __name__ == "__main__":
    sys.exit(main())
