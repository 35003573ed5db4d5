"""Running a batch from this machine: on hutch's own loop, or spread over worker processes."""

import asyncio
import math
import os
from functools import partial
from typing import TYPE_CHECKING

from hutch._backends import registry
from hutch._batch.capacity import this_machine
from hutch._batch.jobs import Job, JobRequest, JobResult
from hutch._model.optional_protocols import HasCapacity, optional
from hutch._model.policy import FIELDS, names_policy_file, resolve_policy
from hutch._runtime import event_loop
from hutch._sandbox.options import Setup

if TYPE_CHECKING:
    from hutch._batch.workers import Worker

_CPUS_PER_LOOP = 4  # the host's side is about a fifth of a short job's work
_JOBS_BEFORE_WORKERS = 200  # jobs: one loop gets through as many while workers would be starting
_SIZING = frozenset({"policy", "cpus", "memory"})


class LocalExecutor:
    def __init__(self, setup: Setup, concurrency: int | None, workers: int | None) -> None:
        self._setup = setup
        self._concurrency = concurrency
        self._requested_workers = workers
        self._workers: list[Worker] = []
        self._started = 0

    async def start(self) -> int:
        self._machine = this_machine()
        self._slots = self._concurrency or await self._remote_slots()
        self._fits_machine = not self._slots
        self._slots = self._slots or self._machine.max_jobs(self._setup.spec.policy)
        loops = math.ceil(min(self._slots, self._machine.cpus) / _CPUS_PER_LOOP)
        self._max_workers = loops if loops > 1 and os.name == "posix" else 0
        self._spread_after = _JOBS_BEFORE_WORKERS
        if self._requested_workers is not None:
            self._max_workers, self._spread_after = self._requested_workers, 0
        return self._slots

    async def _remote_slots(self) -> int:
        """The concurrency reported by a backend that runs code on another machine, or 0."""
        first = registry.candidates(self._setup.backend)[0]
        server = optional(first, HasCapacity)
        return max(1, await server.concurrency()) if server else 0

    async def slots_for(self, job: Job, request: JobRequest) -> int:
        if not self._fits_machine or _SIZING.isdisjoint(job.options):
            return 1
        fields = {name: value for name, value in request.options.items() if name in FIELDS}
        resolve = partial(resolve_policy, request.options.get("policy"), fields)
        is_file = names_policy_file(request.options.get("policy"))
        policy = await event_loop.in_thread(resolve) if is_file else resolve()
        return math.ceil(self._slots / self._machine.max_jobs(policy))

    async def run(self, request: JobRequest) -> JobResult:
        self._started += 1
        if self._max_workers and self._started > self._spread_after:
            from hutch._batch import workers

            if packed := workers.pack(request):
                return await self._least_busy().run(packed)
        return await request.execute()

    def _least_busy(self) -> "Worker":
        from hutch._batch.workers import Worker

        self._workers = [worker for worker in self._workers if worker.alive]
        if len(self._workers) < self._max_workers and all(each.load for each in self._workers):
            self._workers.append(Worker())
        return min(self._workers, key=lambda worker: worker.load)

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._workers))
