"""Taking samples. Each contender of each benchmark has a process of its own, and they take turns.

A contender is a generator function, or a `partial` of one. It sets up, yields a function that
returns one sample, and cleans up. That function raises unless the work was really done.
"""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

_BETWEEN_TURNS = 0.1  # lets one contender's background work end before the next is timed
_LONGEST_TURN = 3600
_TIME_TO_EXIT = 60


class Missing(Exception):
    """A contender is not installed, or cannot run on this machine."""


@dataclass(frozen=True)
class Target:
    """hutch's median is at most `limit` times that of `against`; with none, at most `limit`."""

    limit: float
    against: str | None = None
    strictly: bool = False


@dataclass(frozen=True)
class Benchmark:
    """In each of `rounds`, every contender takes a turn of `calls` samples, `gap` seconds apart.

    The targets are about the contender named `subject`, and those in `more_subjects`. Ratios are
    to the first contender. Those in `once` are slow and far off, so they take a single turn.
    """

    name: str
    title: str
    contenders: Mapping[str, Callable]
    targets: Sequence[Target]
    rounds: int
    calls: int = 1
    gap: float = 0
    warm_ups: int = 1
    unit: str = "ms"
    note: str = ""
    subject: str = "hutch"
    more_subjects: Sequence[str] = ()
    once: Sequence[str] = ()


@dataclass
class Outcome:
    samples: list[float] = field(default_factory=list)
    problem: tuple[str, str] | None = None
    """("missing" or "failed", why). There are no samples then."""


def timed(work, expected):
    """The milliseconds that `work()` takes. It must return `expected`."""
    start = time.perf_counter()
    got = work()
    elapsed = time.perf_counter() - start
    verify(got, expected)
    return elapsed * 1000


def verify(got, expected):
    if got != expected:
        raise RuntimeError(f"expected {expected!r:.100}, got {got!r:.100}")


def choose(groups, names):
    everything = [each for group in groups.values() for each in group]
    known = groups | {each.name: [each] for each in everything}
    for name in names:
        if name not in known:
            raise LookupError(f"unknown benchmark {name!r}; choose from {', '.join(known)}")
    return [each for each in everything if not names or any(each in known[n] for n in names)]


def measure(benchmark):
    """Return each contender's `Outcome`."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, contender in benchmark.contenders.items():
            workers[name] = stack.enter_context(_Worker(contender))
            workers[name].take_turn(benchmark.warm_ups, benchmark.gap)
            workers[name].outcome.samples.clear()
        order = list(workers)
        for number in range(benchmark.rounds):
            for name in order:
                if number == 0 or name not in benchmark.once:
                    time.sleep(_BETWEEN_TURNS)
                    workers[name].take_turn(benchmark.calls, benchmark.gap)
            order.append(order.pop(0))  # nobody always goes first
    return {name: worker.outcome for name, worker in workers.items()}


class _Worker:
    def __init__(self, contender):
        context = multiprocessing.get_context("spawn")
        self.outcome = Outcome()
        self._folder = tempfile.TemporaryDirectory(prefix="hutch-benchmark-")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contender, theirs, self._folder.name))
        self._process.start()
        theirs.close()

    def take_turn(self, calls, gap):
        if self.outcome.problem:
            return
        try:
            self._pipe.send((calls, gap))
            in_time = self._pipe.poll(_LONGEST_TURN)
            kind, value = self._pipe.recv() if in_time else ("failed", "it gave no answer")
        except (EOFError, OSError):
            kind, value = "failed", "its process died"
        if kind == "samples":
            self.outcome.samples += value
        else:
            self.outcome = Outcome(problem=(kind, value))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        self._process.join(_TIME_TO_EXIT)
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._folder.cleanup()


def _serve(contender, pipe, folder):
    os.dup2(2, 1)  # stdout is the report's
    os.chdir(folder)
    os.environ["HUTCH_HOME"] = os.path.join(folder, "home")
    request = pipe.recv()
    try:
        with contextlib.contextmanager(contender)() as sample:
            while request:
                calls, gap = request
                samples = []
                for _ in range(calls):
                    if gap:
                        time.sleep(gap)
                    samples.append(sample())
                pipe.send(("samples", samples))
                request = pipe.recv()
    except Missing as error:
        pipe.send(("missing", str(error)))
    except Exception as error:
        pipe.send(("failed", " ".join(f"{type(error).__name__}: {error}".split())))
