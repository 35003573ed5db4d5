"""What one command or cell has used. The backend's figures cover all of its process's life."""

import asyncio
import contextlib
import os

from hutch._backends.interface import Process
from hutch._model import signals
from hutch._model.errors import HutchError
from hutch._model.operations import Exit, Reading
from hutch._model.result import Status, Usage
from hutch._sandbox.execution import Execution

KILLED = 128 + signals.SIGKILL

_SHORTEST_CPU_CHECK = 0.01
_CORES = os.cpu_count() or 1


class Gauge:
    def __init__(self, process: Process, ending: asyncio.Task[Exit]) -> None:
        self._process = process
        self._ending = ending
        self.before = self._latest = Reading(0.0, 0, None, 0, 0, False, 0, 0)

    async def zero(self, *, afresh: bool = True) -> None:
        """Count from now, or else from the latest figures that were taken."""
        if afresh:
            await self._measure()
        self.before = self._latest

    async def cpu_time(self) -> float:
        now = await self._measure()
        return now.cpu_time - self.before.cpu_time if now else 0.0

    async def hold_to_cpu_time(self, limit: float, execution: Execution) -> None:
        while (left := limit - await self.cpu_time()) > 0:
            await asyncio.sleep(max(left / _CORES, _SHORTEST_CPU_CHECK))
        execution.stop(Status.CPU_LIMIT)

    async def exit(self, code: int, duration: float) -> Exit:
        """For a command that the process has outlived."""
        if (after := await self._measure(brief=code == 0)) is None:
            return Exit(code, duration, Usage(), frozenset())
        seen = {
            Status.MEMORY_LIMIT: after.oom_kills > self.before.oom_kills,
            Status.PROCESS_LIMIT: after.refused_forks > self.before.refused_forks,
            Status.DISK_LIMIT: after.disk_full,
        }
        evidence = frozenset(status for status in seen if seen[status])
        return Exit(code, duration, self._used(after.cpu_time, after.peak_memory), evidence)

    def last_exit(self, duration: float, *, by_hutch: bool) -> Exit:
        """For one that ended with the process. Keeps only the evidence that may be its own."""
        ended, stale = self._ending.result(), set()
        if self.before.oom_kills and (by_hutch or ended.exit_code != KILLED):
            stale.add(Status.MEMORY_LIMIT)
        if self.before.refused_forks:
            stale.add(Status.PROCESS_LIMIT)
        usage = self._used(ended.usage.cpu_time, ended.usage.peak_memory)
        return Exit(ended.exit_code, duration, usage, ended.evidence - stale)

    def _used(self, cpu_time: float | None, peak: int | None) -> Usage:
        return Usage(cpu_time and max(cpu_time - self.before.cpu_time, 0.0), peak)

    async def _measure(self, *, brief: bool = True) -> Reading | None:
        """None once the process has gone."""
        with contextlib.suppress(HutchError):
            reading = await self._process.measure(brief=brief)
            if not self._ending.done():
                self._latest = reading
                return reading
        return None
