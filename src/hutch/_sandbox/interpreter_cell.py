"""One cell as it runs. The host holds it to its limits, as the backend sees only the kernel."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable

from hutch._backends import reactor
from hutch._backends.interface import Connection
from hutch._model import signals
from hutch._model.errors import HutchError
from hutch._model.operations import Exit, Reading
from hutch._model.result import Result, Status, Usage
from hutch._sandbox.core import Core
from hutch._sandbox.execution import Execution, StreamName
from hutch._sandbox.functions_clock import Clock
from hutch._sandbox.functions_wire import Message
from hutch._sandbox.interpreter_kernel import Kernel
from hutch._sandbox.interpreter_report import Report
from hutch._sandbox.jobs import Job

_INTERRUPTED = 128 + signals.SIGINT
_KILLED = 128 + signals.SIGKILL
_TIME_TO_START = 60.0
_TIME_TO_STOP = 2.0
_BACKLOG = 2**18  # output that may wait for a slow listener before the cell is held up
_LAST_BACKLOG = 2**22  # a cell that is being stopped is not held up: past this, output is lost
_SHORTEST_CPU_CHECK = 0.01
_CORES = os.cpu_count() or 1


class RunningCell:
    def __init__(
        self, core: Core, connection: Connection, kernel: Kernel, job: Job, report: Report
    ) -> None:
        self.execution = Execution(
            core,
            connection,
            job.policy,
            stop=self._stop,
            cpu_time=self._cpu_time,
            listener=job.listener,
        )
        self._kernel = kernel
        self._job = job
        self._report = report
        self._before = kernel.reading
        self._chores: list[asyncio.TimerHandle | asyncio.Task[None] | Clock] = []
        self._clock: Clock | None = None
        self._backlog: deque[tuple[StreamName, bytes]] = deque()
        self._backlog_size = 0
        self._news = asyncio.Event()
        self._room = asyncio.Event()
        self._submitted = self._began = self._stopping = self._killed = self._over = False
        self._started_at = self._ended_at = time.monotonic()

    async def run(self, order: bytes) -> Result:
        """If this is cancelled or fails, the cell is stopped first."""
        execution, job = self.execution, self._job
        assert isinstance(job.what, str)
        try:
            await execution.begin(job.what, job.cancel)
            if job.policy._limits.cpu_time or self._kernel.calls:  # threads work between cells too
                self._before = await self._measure() or self._before
            if job.cancel is not None and job.cancel.is_set():
                execution.stop(Status.CANCELLED)
            if not self._over:
                self._submit(order)
            return await self._follow()
        except (Exception, asyncio.CancelledError):
            execution.go_quiet()
            execution.stop(Status.CANCELLED)
            await execution.announce(await self._follow())
            raise
        finally:
            execution.end_chores()
            if not self._over:  # cancelled again as it was stopping
                self._kernel.process.kill()
                self._end()

    async def hear(self, stream: StreamName, data: bytes) -> None:
        if self._backlog_size < _LAST_BACKLOG:
            self._backlog.append((stream, data))
            self._backlog_size += len(data)
            self._news.set()
        while self._backlog_size > _BACKLOG and not self._stopping and not self._over:
            self._room.clear()
            await self._room.wait()

    def note(self, message: Message) -> None:
        say = message.get("say")
        if say == "ready":
            self._start_clock()
        elif message.get("cell") != self._kernel.cells or self._killed:
            pass
        elif say == "began" and not self._began:
            self._began = True
            if self._stopping:
                self._interrupt()
        elif say == "output":
            self._report.add_output(message)
        elif say == "done":
            self._report.finish(message)
            self._end()

    def kernel_ended(self) -> None:
        self._end()

    def kill(self) -> None:
        self._killed = True
        self._kernel.process.kill()

    def _submit(self, order: bytes) -> None:
        kernel = self._kernel
        kernel.audience, self._submitted = self, True
        kernel.cells += 1
        if kernel.exit.done():
            self._end()
            return
        kernel.process.mark()
        reactor.background(kernel.submit(order))
        if kernel.ready:
            self._start_clock()
        else:
            self._later(_TIME_TO_START, self._give_up_on_start)

    def _start_clock(self) -> None:
        if self._clock:
            return
        calls, policy = self._kernel.calls, self._job.policy
        self._started_at = time.monotonic()
        self._clock = Clock(
            policy, calls.waiting if calls else None, self._cpu_time, self._time_out
        )
        self._chores.append(self._clock)
        if limit := policy._limits.cpu_time:
            self._chores.append(reactor.background(self._hold_to_cpu_time(limit)))

    def _time_out(self) -> None:
        self.execution.stop(Status.TIMEOUT)

    def _give_up_on_start(self) -> None:
        if not self._clock:
            self._time_out()

    async def _hold_to_cpu_time(self, limit: float) -> None:
        while (left := limit - await self._cpu_time()) > 0:
            await asyncio.sleep(max(left / _CORES, _SHORTEST_CPU_CHECK))
        self.execution.stop(Status.CPU_LIMIT)

    def _stop(self) -> None:
        if self._stopping or self._over:
            return
        self._stopping = True
        self._room.set()
        if not self._submitted:
            self._end()
            return
        self._interrupt()
        self._later(_TIME_TO_STOP / 2, self._interrupt)  # a bare `except` may swallow one
        self._later(_TIME_TO_STOP, self.kill)

    def _interrupt(self) -> None:
        if self._began:  # until then the kernel would ignore it
            self._kernel.process.signal(signals.SIGINT)
            self._kernel.process.kill_unmarked()

    def _end(self) -> None:
        self._over, self._ended_at = True, time.monotonic()
        self._kernel.audience = None
        if self._stopping and self._submitted and self._kernel.calls:
            self._kernel.calls.give_up()
        for chore in self._chores:
            chore.cancel()
        self._news.set()
        self._room.set()

    async def _follow(self) -> Result:
        while self._backlog or not self._over:
            if self._backlog:
                stream, data = self._backlog.popleft()
                self._backlog_size -= len(data)
                self._room.set()
                await self.execution.add(stream, data)
            else:
                self._news.clear()
                await self._news.wait()
        return await self.execution.conclude(await self._exit())

    async def _exit(self) -> Exit:
        duration, before = self._ended_at - self._started_at, self._before
        if not self._submitted:
            return Exit(_INTERRUPTED, 0.0, Usage(0.0), frozenset())
        if (code := self._report.exit_code) is None:
            return self._exit_with_kernel(self._kernel.exit.result(), duration)
        if self._stopping:
            code = _INTERRUPTED
        if (after := await self._measure(brief=code == 0)) is None:
            return Exit(code, duration, Usage(), frozenset())
        evidence = set()
        if after.oom_kills > before.oom_kills:
            evidence.add(Status.MEMORY_LIMIT)
        if after.refused_forks > before.refused_forks:
            evidence.add(Status.PROCESS_LIMIT)
        if after.disk_full:
            evidence.add(Status.DISK_LIMIT)
        return Exit(
            code, duration, self._used(after.cpu_time, after.peak_memory), frozenset(evidence)
        )

    def _exit_with_kernel(self, ended: Exit, duration: float) -> Exit:
        """The backend's evidence covers the kernel's life. Keep what may be this cell's."""
        stale = set()
        if self._before.oom_kills and (self._killed or ended.exit_code != _KILLED):
            stale.add(Status.MEMORY_LIMIT)
        if self._before.refused_forks:
            stale.add(Status.PROCESS_LIMIT)
        code = ended.exit_code or (_INTERRUPTED if self._stopping else 0)
        usage = self._used(ended.usage.cpu_time, ended.usage.peak_memory)
        return Exit(code, duration, usage, ended.evidence - stale)

    def _used(self, cpu_time: float | None, peak: int | None) -> Usage:
        """The peak is the kernel's, as a cell's memory includes what earlier ones left."""
        return Usage(cpu_time and max(cpu_time - self._before.cpu_time, 0.0), peak)

    async def _measure(self, *, brief: bool = True) -> Reading | None:
        """None once the kernel has gone."""
        with contextlib.suppress(HutchError):
            reading = await self._kernel.process.measure(brief=brief)
            if not self._kernel.exit.done():
                self._kernel.reading = reading
                return reading
        return None

    async def _cpu_time(self) -> float:
        now = await self._measure()
        return now.cpu_time - self._before.cpu_time if now else 0.0

    def _later(self, delay: float, action: Callable[[], object]) -> None:
        self._chores.append(reactor.loop().call_later(delay, action))
