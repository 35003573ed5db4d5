"""Scheduling a batch's jobs: slots, retries, and delivery of outcomes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol

from hutch._batch.jobs import Job, JobRequest, JobResult, Outcome, results_of
from hutch._model.errors import BackendError, BackendUnavailableError, SandboxClosedError
from hutch._model.result import Status
from hutch._runtime import event_loop
from hutch._sandbox.options import Content

_RETRYABLE = (BackendError, BackendUnavailableError, SandboxClosedError, OSError)
_INITIAL_BACKOFF = 0.05
_MAX_BACKOFF = 10.0


class Executor(Protocol):
    """Where jobs run. Every method is called on hutch's loop."""

    async def start(self) -> int:
        """Returns the number of slots."""

    async def slots_for(self, job: Job, request: JobRequest) -> int:
        """How many a job takes up. One that asks for more than the others may take several."""

    async def run(self, request: JobRequest) -> JobResult: ...

    async def close(self) -> None: ...


class Dispatcher:
    """Runs on hutch's loop. `deliver` gets exactly one outcome for each job that is submitted."""

    def __init__(
        self,
        executor: Executor,
        shared: Mapping[str, Any],
        retries: int,
        deliver: Callable[[Outcome], object],
    ) -> None:
        self._executor = executor
        self._shared = shared
        self._retries = retries
        self._deliver = deliver
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> int:
        slots = await self._executor.start()
        self._slots = asyncio.Semaphore(slots)
        self._queue_lock = asyncio.Lock()
        return slots

    def submit(self, index: int, job: Job) -> None:
        task = event_loop.background(self._run_job(index, job))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """Stop whatever is still running."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._executor.close()

    async def _run_job(self, index: int, job: Job) -> None:
        attempts = 0
        try:
            request = JobRequest.of(job, self._shared)
            # A stream that has been partly read would give another attempt the wrong input.
            retries = self._retries * isinstance(request.options.get("stdin"), Content | None)
            async with self._acquire_slots(job, request):
                while True:
                    attempts += 1
                    try:
                        answer = await self._executor.run(request)
                        if attempts > retries or not _lost_a_sandbox(answer):
                            break
                    except _RETRYABLE as error:
                        if attempts > retries:
                            raise
                        event_loop.log.info(
                            "job %d is tried again: %s", index, type(error).__name__
                        )
                    await asyncio.sleep(min(_INITIAL_BACKOFF * 4 ** (attempts - 1), _MAX_BACKOFF))
        except Exception as error:
            self._deliver(Outcome(job, index, error, attempts))
        else:
            self._deliver(Outcome(job, index, None, attempts, answer))

    @asynccontextmanager
    async def _acquire_slots(self, job: Job, request: JobRequest) -> AsyncIterator[None]:
        """First come, first served, so that small jobs cannot starve a large one."""
        async with self._queue_lock:
            slots = await self._executor.slots_for(job, request)
            for _ in range(slots):
                await self._slots.acquire()
        try:
            yield
        finally:
            for _ in range(slots):
                self._slots.release()


def _lost_a_sandbox(answer: JobResult) -> bool:
    """Either the host or the code may have caused it. Only a retry can tell which."""
    return any(result.status == Status.SANDBOX_LOST for result in results_of(answer))
