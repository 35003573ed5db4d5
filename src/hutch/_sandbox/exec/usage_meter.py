"""What one command or cell has used. The backend's figures cover all of its process's life."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from hutch._model import signals
from hutch._model.backend import Process
from hutch._model.deadlines import Deadline, DeadlineReport
from hutch._model.errors import HutchError
from hutch._model.operations import Exit, Reading
from hutch._model.optional_protocols import EnforcesDeadlines, optional
from hutch._model.policy import limits_of
from hutch._model.result import Status, Usage, limits_met
from hutch._runtime import event_loop
from hutch._sandbox.exec.execution import Execution
from hutch._sandbox.exec.host_timeout import HostTimeout, WaitTimer

KILLED = 128 + signals.SIGKILL

_MIN_CPU_POLL = 0.01
_CORES = os.cpu_count() or 1


class UsageMeter:
    def __init__(self, process: Process, ending: asyncio.Task[Exit]) -> None:
        self._process = process
        self._ending = ending
        self.before = self._latest = Reading(0.0, 0, None, 0, 0, False, 0, 0)
        self._report: DeadlineReport | None = None
        self._hit_between_commands: frozenset[Status] = frozenset()
        self._end_is_reported = False

    def inherit_limit_hits(self, earlier: "UsageMeter") -> None:
        """From the previous process, which a limit may have ended between two commands."""
        if (
            earlier._ending.done()
            and not earlier._end_is_reported
            and not earlier._ending.exception()
        ):
            ended = earlier.last_exit(0.0, by_hutch=False)
            self._hit_between_commands |= ended.also_met | ended.evidence & {Status.MEMORY_LIMIT}

    async def reset(self, *, measure_now: bool = True) -> None:
        """Count from now, or else from the latest figures that were taken."""
        earlier = self._latest
        if measure_now:
            await self._measure()
        self.before, self._report = self._latest, None
        self._hit_between_commands |= _limits_met(earlier, self.before)

    def set_deadline(self, deadline: Deadline, stop: Callable[[Status], object]) -> None:
        def on_report(report: DeadlineReport) -> None:
            self._report = report
            if report.expired:
                stop(report.expired)

        if enforcer := optional(self._process, EnforcesDeadlines):
            enforcer.set_deadline(deadline, on_report)

    @property
    def expired(self) -> bool:
        return bool(self._report and self._report.expired)

    async def cpu_time(self) -> float:
        now = await self._measure()
        return now.cpu_time - self.before.cpu_time if now else 0.0

    def enforce_limits(
        self, execution: Execution, waiting: WaitTimer | None, until: contextlib.ExitStack
    ) -> None:
        """Enforce its `timeout` and `cpu_time` from now, until that stack is closed."""
        policy, stop = execution.job.policy, execution.stop
        until.callback(HostTimeout(self._process, policy, waiting, self.cpu_time, stop).cancel)
        if limit := limits_of(policy).cpu_time:
            until.callback(event_loop.background(self._enforce_cpu_limit(limit, execution)).cancel)

    async def _enforce_cpu_limit(self, limit: float, execution: Execution) -> None:
        while (left := limit - await self.cpu_time()) > 0:
            await asyncio.sleep(max(left / _CORES, _MIN_CPU_POLL))
        execution.stop(Status.CPU_LIMIT)

    async def exit(self, code: int, duration: float) -> Exit:
        """For a command that the process has outlived."""
        if (after := await self._measure(brief=code == 0)) is None:
            return self._as_reported(Exit(code, duration, Usage(), frozenset()))
        evidence = _limits_met(self.before, after)
        evidence |= {Status.DISK_LIMIT} if code and after.disk_full else set()
        usage = self._used(after.cpu_time, after.peak_memory)
        return self._as_reported(Exit(code, duration, usage, evidence))

    def last_exit(self, duration: float, *, by_hutch: bool) -> Exit:
        """For one that ended with the process. Keeps only the evidence that may be its own."""
        ended, stale, self._end_is_reported = self._ending.result(), set(), True
        if self.before.oom_kills and (by_hutch or ended.exit_code != KILLED):
            stale.add(Status.MEMORY_LIMIT)
        if self.before.refused_forks:
            stale.add(Status.PROCESS_LIMIT)
        usage = self._used(ended.usage.cpu_time, ended.usage.peak_memory)
        own = ended._replace(duration=duration, usage=usage, evidence=ended.evidence - stale)
        return self._as_reported(own)

    def _as_reported(self, ended: Exit) -> Exit:
        """The host's own clock also counts the time for which the caller was stalled."""
        report, self._report = self._report, None
        also_met = ended.also_met | self._hit_between_commands
        self._hit_between_commands = frozenset()
        if report:
            return ended._replace(duration=report.duration, also_met=also_met | report.also_met)
        return ended._replace(also_met=also_met)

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


def _limits_met(before: Reading, after: Reading) -> frozenset[Status]:
    refused_forks = after.refused_forks - before.refused_forks
    return limits_met(after.oom_kills - before.oom_kills, refused_forks)
