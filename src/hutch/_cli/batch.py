"""`hutch batch`."""

import argparse
import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

import hutch
from hutch._backends import registry
from hutch._batch.job_file import BadLine, JobLine, count_lines, read_jobs
from hutch._batch.jobs import Job, Outcome
from hutch._batch.many import run_many
from hutch._batch.result_file import ResultFile, line_for
from hutch._cli import statuses
from hutch._cli.parser import UsageError
from hutch._cli.policy_flags import add_policy_flags, sandbox_options
from hutch._cli.streams import say, write
from hutch._model.error_text import missing_path, quote
from hutch._model.errors import FileTooLargeError, PolicyError
from hutch._model.languages import find_language
from hutch._model.policy import resolve_policy
from hutch._runtime.sync_bridge import wait_for
from hutch._sandbox.options import parse_setup

_BAD_LINES = 1
_REPORT_INTERVAL = 30  # seconds, where there is no terminal for a bar
_PASSED_THROUGH = (
    "language",
    "concurrency",
    "workers",
    "retries",
    "compare",
    "tolerance",
    "fail_fast",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("jobs", metavar="JOBS", help="JSON Lines, each with an id and code; `-` for stdin")
    add("-o", "--output", metavar="RESULTS", help="added to, skipping what it has (default stdout)")
    add("--language", metavar="NAME", help="for jobs that name none (default python)")
    add("--concurrency", metavar="N", type=int, help="default: what the CPUs and memory hold")
    add("--workers", metavar="N", type=int, help="processes that share the host's side of the work")
    add("--retries", metavar="N", type=int, help="when hutch itself fails to run a job (default 2)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ray", metavar="ADDRESS", nargs="?", const="", help="spread the jobs over a Ray cluster")
    add("--remote", metavar="URL", help="run them in a `hutch serve`, with $HUTCH_TOKEN")
    add = parser.add_argument_group("judging").add_argument
    add("--compare", metavar="HOW", help="tokens (the default) or exact")
    add("--tolerance", metavar="X", type=float, help="for numbers, absolute or relative")
    add("--fail-fast", action="store_const", const=True, help="stop at a job's first failed case")
    add_policy_flags(parser)


def run(args: argparse.Namespace) -> int:
    options = sandbox_options(args)
    options["policy"] = resolve_policy(options.get("policy"), {})  # read once: it may be a pipe
    if args.remote is not None:
        if "backend" in options:
            raise UsageError("the server chooses the backend; leave --backend out")
        options["backend"] = hutch.Remote(args.remote, token=os.environ.get("HUTCH_TOKEN") or None)
    own = {name: getattr(args, name) for name in _PASSED_THROUGH}
    own |= {"ordered": False, "executor": "local" if args.ray is None else "ray"}
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(_open_jobs(args.jobs, args.output))
        tracker = _BatchTracker()
        outcomes = run_many(tracker.pending_jobs(source), **options, **own)
        stack.enter_context(_ready_executor(args, options))
        if args.output not in (None, "-"):
            tracker.resume(stack.enter_context(contextlib.closing(ResultFile(args.output))))
        try:
            with _progress(count_lines(source)) as tracker.advance, contextlib.closing(outcomes):
                for outcome in outcomes:
                    tracker.record(outcome)
        except KeyboardInterrupt:
            say(f"interrupted after {tracker.summary()}")
            raise
        if tracker.is_empty:
            raise UsageError(f"{quote(args.jobs)} holds no jobs; check what wrote it")
        say(tracker.summary())
    return statuses.HUTCH_FAILED if tracker.errors else _BAD_LINES if tracker.bad_lines else 0


def _open_jobs(path: str, output: str | None) -> IO[bytes]:
    if path == "-":
        return open(0, "rb", closefd=False)
    if not os.path.exists(path):
        raise missing_path("jobs file", path)
    if output and os.path.isfile(output) and os.path.samefile(path, output):
        raise UsageError(f"{quote(path)} holds the jobs; name another file for the results")
    return open(path, "rb")


@contextlib.contextmanager
def _ready_executor(args: argparse.Namespace, options: dict[str, Any]) -> Iterator[None]:
    """An error that would fail every job is raised once, before any job is read."""
    if args.ray is None:
        language = find_language(args.language or "python").name
        setup = parse_setup(options, (), single_use=True, language=language)
        wait_for(registry.select(registry.candidates(setup.backend), setup.spec))
        yield
        return
    from hutch._batch import ray_executor

    ray_executor.connect(args.ray or None)
    try:
        yield
    finally:
        ray_executor.disconnect()


class _BatchTracker:
    """Accounts for every line of the jobs: done before, done now, bad, or failed by hutch."""

    def __init__(self) -> None:
        self.advance: Callable[[], object] = lambda: None
        self.bad_lines = self.errors = 0
        self._completed = self._skipped = 0
        self._done: dict[str | int, str] = {}
        self._tally: Counter[str] = Counter()
        self._output = 1
        self._began = time.monotonic()

    @property
    def is_empty(self) -> bool:
        return not (self._completed or self._skipped or self.bad_lines or self.errors)

    def resume(self, results: ResultFile) -> None:
        self._done, self._tally, self._output = results.done, results.tally, results.fileno()

    def pending_jobs(self, source: IO[bytes]) -> Iterator[Job]:
        for job in read_jobs(source):
            if isinstance(job, BadLine):
                self._reject_line(*job)
                continue
            line = cast(JobLine, job.id)
            if line.id not in self._done:
                yield job
            elif self._done.pop(line.id) == line.digest:
                self._skipped += 1
                self.advance()
            else:
                advice = "remove that result, or name another file with -o"
                self._reject_line(
                    line.number, f"{quote(line.id)} has changed since it ran; {advice}"
                )

    def record(self, outcome: Outcome) -> None:
        line = cast(JobLine, outcome.job.id)
        if isinstance(outcome.error, PolicyError | FileTooLargeError):
            self._reject_line(line.number, str(outcome.error))
            return
        write(self._output, line_for(line, outcome))
        if outcome.error:
            self.errors += 1
            say(f"line {line.number} could not be run: {outcome.error}")
        else:
            self._completed += 1
            judgement = outcome.judgement
            self._tally[outcome.result.status if judgement is None else judgement.verdict] += 1
        self.advance()

    def _reject_line(self, number: int, problem: str) -> None:
        self.bad_lines += 1
        say(f"line {number}: {problem}")
        self.advance()

    def summary(self) -> str:
        parts = [f"{_count(self._completed, 'job')} in {time.monotonic() - self._began:.1f} s"]
        if self._skipped:
            parts[0] += f", and {self._skipped:,} done before"
        if self._tally:
            ranked = sorted(self._tally.items(), key=lambda item: (-item[1], item[0]))
            parts[0] += ": " + ", ".join(f"{count:,} {name}" for name, count in ranked)
        if self.bad_lines:
            parts.append(_count(self.bad_lines, "bad line"))
        if self.errors:
            parts.append(f"hutch failed to run {self.errors:,}, which the same command tries again")
        return "; ".join(parts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Callable[[], object]]:
    if sys.stderr and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        columns = BarColumn(), MofNCompleteColumn(separator=" of "), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
            task = bar.add_task("", total=total)
            yield lambda: bar.advance(task)
        return
    done, due = 0, time.monotonic() + _REPORT_INTERVAL

    def advance() -> None:
        nonlocal done, due
        done += 1
        if time.monotonic() >= due:
            due = time.monotonic() + _REPORT_INTERVAL
            say(f"{done:,} done" if total is None else f"{done:,} of {total:,} done")

    yield advance
