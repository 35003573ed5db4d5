"""Batches in real sandboxes."""

import asyncio
import io
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import aclosing

import pytest
from support_batch import BENCHMARKS, Flaky, processes_with, sleeper, until

import hutch
from hutch import Case, Job
from hutch._backends.native.backend import Native
from hutch._batch import capacity, local_executor

pytestmark = pytest.mark.usefixtures("native")

SPAN = "import time; print(time.time()); time.sleep(0.1); print(time.time())"


def outputs(jobs, **options):
    return [outcome.result.stdout.strip() for outcome in hutch.run_many(jobs, **options)]


def most_at_once(jobs, **options):
    spans = [list(map(float, output.split())) for output in outputs(jobs, **options)]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def own_workers():
    found = processes_with("hutch._batch.workers")
    return [pid for pid, parent in found.items() if parent == os.getpid()]


@pytest.mark.parametrize("workers", [0, 2])
def test_outcomes_come_in_order_each_from_a_fresh_sandbox(workers):
    code = "import os, time; time.sleep({}); print({}, os.listdir()); open('mark', 'w')"
    jobs = [code.format(0.1 * (n == 0), n) for n in range(12)]
    assert outputs(jobs, concurrency=3, workers=workers) == [f"{n} ['main.py']" for n in range(12)]
    assert own_workers() == []


def test_unordered_outcomes_do_not_wait_and_leaving_early_stops_the_rest():
    code, word = sleeper()
    outcomes = hutch.run_many([code, Job("pass", id="quick")], ordered=False, concurrency=2)
    first = next(outcomes)
    assert (first.index, first.job.id, first.error, first.judgement) == (1, "quick", None, None)
    until(lambda: processes_with(word))
    outcomes.close()
    assert not processes_with(word)


def test_an_endless_iterable_is_drawn_lazily_on_the_callers_thread():
    threads = []

    def jobs():
        while True:
            threads.append(threading.current_thread())
            yield "pass"

    outcomes = hutch.run_many(jobs(), concurrency=2, ordered=False)
    assert threads == []
    assert len(list(itertools.islice(outcomes, 3))) == 3
    outcomes.close()
    assert 3 <= len(threads) <= 3 + 4
    assert set(threads) == {threading.current_thread()}


def test_a_slow_job_does_not_hold_up_the_work_behind_it():
    enough = threading.Event()

    def jobs():
        yield Job(sleeper()[0], cancel=enough)
        yield from ["pass"] * 20
        enough.set()

    statuses = [outcome.result.status for outcome in hutch.run_many(jobs(), concurrency=2)]
    assert statuses == ["cancelled"] + ["ok"] * 20


def test_a_failing_iterable_raises_after_the_outcomes_before_it():
    outcomes = hutch.run_many(f"print({1 // n})" for n in (1, 2, 0))
    assert [next(outcomes).result.stdout for _ in range(2)] == ["1\n", "0\n"]
    with pytest.raises(ZeroDivisionError):
        next(outcomes)


def test_a_jobs_options_win_over_the_batchs():
    code = "import os; print(os.environ['A'], os.environ['B'], sorted(os.listdir()), input())"
    jobs = [
        Job(code, env={"B": "own"}, files={"b": ""}, stdin="own"),
        Job("echo $B $(cat)", "bash"),
        Job("print(1.01)", cases=[Case(expected="1")], tolerance=0.1),
        Job("print(1)", cases=[Case(expected="1"), Case(expected="1\n")]),
    ]
    shared = {"env": {"A": "a", "B": "b"}, "files": {"a": ""}, "stdin": "shared"}
    one, two, near, exact = hutch.run_many(jobs, compare="exact", **shared)
    assert one.result.stdout == "a own ['a', 'b', 'main.py'] own\n"
    assert two.result.stdout == "b shared\n"
    assert near.judgement.passed
    assert [case.passed for case in exact.judgement.cases] == [False, True]
    assert exact.result is exact.judgement.cases[0].result


def test_hutchs_failure_is_retried_then_reported_and_the_rest_go_on():
    cases = [Case(expected="1")]
    jobs = [Job("print(1)", cases=cases, env={"FAIL": n}) for n in ("2", "3", "0")]
    mended, broken, sound = hutch.run_many(jobs, backend=Flaky())
    assert (mended.judgement.passed, mended.attempts, sound.attempts) == (True, 3, 1)
    assert isinstance(broken.error, hutch.BackendError)
    assert broken.to_dict().keys() == {"id", "error"}
    for name in ("result", "judgement"):
        with pytest.raises(hutch.BackendError, match="broke"):
            getattr(broken, name)


def test_neither_the_codes_failure_nor_a_bad_job_nor_a_stream_is_retried():
    jobs = ["1 / 0", Job("", timeout=-1), None, Job("", stdin=io.BytesIO(), env={"FAIL": "1"})]
    outcomes = list(hutch.run_many(jobs, backend=Flaky()))
    assert [outcome.attempts for outcome in outcomes] == [1] * 4
    errors = [outcome.error and type(outcome.error) for outcome in outcomes]
    assert errors == [None, hutch.PolicyError, hutch.PolicyError, hutch.BackendError]


def test_a_lost_sandbox_counts_only_if_it_is_lost_every_time():
    class Losing(Native):
        losses = iter([True, False, True, True, True])

        async def open(self, spec):
            connection = await super().open(spec)
            start = connection.start

            async def start_and_lose(command):
                process = await start(command)
                if next(self.losses):
                    connection._channel.lose("the test says so")
                return process

            connection.start = start_and_lose
            return connection

    jobs = [Job("print(1)", cases=[Case(expected="1")])] * 2
    outcomes = hutch.run_many(jobs, backend=Losing(), concurrency=1)
    found = [(outcome.judgement.verdict, outcome.attempts) for outcome in outcomes]
    assert found == [("accepted", 2), ("sandbox_lost", 3)]


def test_concurrency_is_a_bound():
    assert most_at_once([SPAN] * 5, concurrency=2) <= 2


def test_by_default_jobs_take_turns_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(local_executor, "this_machine", lambda: capacity.Machine(4, 2**30))
    assert most_at_once([SPAN] * 3, memory="600m") == 1
    assert most_at_once([Job(SPAN, memory="600m")] * 3, memory="64m") == 1
    assert most_at_once([SPAN.replace("0.1", "0.5")] * 4, memory="64m") > 1


def test_a_long_batch_on_a_large_machine_is_spread_over_processes(monkeypatch):
    monkeypatch.setattr(local_executor, "this_machine", lambda: capacity.Machine(8, 2**40))
    monkeypatch.setattr(local_executor, "_JOBS_BEFORE_WORKERS", 4)
    assert max(len(own_workers()) for _ in hutch.run_many(["pass"] * 4)) == 0
    assert max(len(own_workers()) for _ in hutch.run_many(["pass"] * 16)) == 2


def test_a_job_whose_worker_is_killed_is_run_again():
    code, word = sleeper()
    first = []

    def kill_worker():
        first.extend(until(lambda: processes_with(word)))
        os.kill(*own_workers(), signal.SIGKILL)
        (second,) = until(lambda: processes_with(word).keys() - first)
        os.kill(second, signal.SIGTERM)

    threading.Thread(target=kill_worker, daemon=True).start()
    (outcome,) = hutch.run_many([code], workers=1)
    assert (outcome.attempts, outcome.result.exit_code) == (2, 128 + signal.SIGTERM)
    until(lambda: not processes_with(word))


def test_workers_know_the_callers_languages_and_its_functions_stay_with_it(register_language):
    register_language(hutch.Language("cat", [".cat"], ["cat", "{script}"]))
    seen = []
    jobs = [Job("meow", "cat"), Job("print(1)", cases=[Case(compare=lambda a, _: seen.append(a))])]
    assert outputs(jobs, workers=1) == ["meow", "1"]
    assert seen == ["1\n"]


def test_workers_and_their_sandboxes_end_with_a_killed_caller():
    code, word = sleeper()
    script = "import hutch; list(hutch.run_many([input()], workers=1))"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as caller:
        caller.stdin.write(code.encode())
        caller.stdin.close()
        until(lambda: processes_with(word))
        workers = processes_with("hutch._batch.workers")
        (worker,) = (pid for pid, parent in workers.items() if parent == caller.pid)
        caller.kill()
    until(lambda: not processes_with(word) and worker not in processes_with("hutch._batch"))


def test_an_async_source_may_wait_for_outcomes():
    async def main():
        queue, seen = asyncio.Queue(), []
        queue.put_nowait(1)

        async def jobs():
            while (number := await queue.get()) < 9:
                yield f"print({number} * 2)"

        async for outcome in hutch.arun_many(jobs()):
            seen.append(int(outcome.result.stdout))
            queue.put_nowait(seen[-1])
        return seen

    assert asyncio.run(main()) == [2, 4, 8, 16]


def test_an_async_batch_raises_its_iterables_error_last():
    async def main():
        outcomes = hutch.arun_many(f"print({1 // n})" for n in (1, 0))
        assert (await anext(outcomes)).result.stdout == "1\n"
        with pytest.raises(ZeroDivisionError):
            await anext(outcomes)

    asyncio.run(main())


def test_cancelling_an_async_batch_stops_its_jobs():
    code, word = sleeper()

    async def consume():
        async with aclosing(hutch.arun_many(itertools.repeat(code))) as outcomes:
            await anext(outcomes)

    async def main():
        task = asyncio.create_task(consume())
        await asyncio.to_thread(until, lambda: processes_with(word))
        task.cancel()
        await asyncio.wait([task])

    start = time.monotonic()
    asyncio.run(main())
    assert not processes_with(word)
    assert time.monotonic() - start < 30


@pytest.mark.parametrize(
    ("jobs", "options", "message"),
    [
        ("print(1)", {}, "iterable of code or Jobs"),
        ([], {"concurrency": 0}, "whole number, 1 to"),
        ([], {"concurency": 2}, "did you mean 'concurrency'"),
        ([], {"executor": "rey"}, "did you mean 'ray'"),
        ([], {"memory": "lots"}, "memory"),
        ([], {"language": "pyton"}, "did you mean 'python'"),
        ([], {"stdin": io.BytesIO()}, "cannot share a stream"),
    ],
)
def test_a_bad_option_of_the_batch_is_refused_at_once(jobs, options, message):
    with pytest.raises(hutch.PolicyError, match=message):
        hutch.run_many(jobs, **options)


@pytest.mark.parametrize("where", [[], ["--serve"]], ids=["locally", "through a server"])
def test_hostile_jobs_among_ordinary_ones_each_get_their_verdict(where):
    if where:
        pytest.importorskip("fastapi")
    command = [sys.executable, BENCHMARKS / "gauntlet.py", "--jobs=63", "--hostile-every=7", *where]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "63 outcomes" in done.stdout
