"""One cell as it runs: handing it to the kernel, and interrupting it if it must be stopped."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from hutch._model import signals
from hutch._model.backend import Connection
from hutch._model.operations import Exit
from hutch._model.policy import limits_of
from hutch._model.result import Result, Status, Usage
from hutch._runtime import event_loop, pause_aware_timer
from hutch._sandbox.exec.execution import Execution
from hutch._sandbox.exec.host_timeout import deadline_of
from hutch._sandbox.exec.options import CommandJob, StreamName
from hutch._sandbox.exec.output_queue import OutputQueue
from hutch._sandbox.exec.result import make_result
from hutch._sandbox.exec.side_channel import Message
from hutch._sandbox.interpreter.cell_report import CellReport
from hutch._sandbox.interpreter.kernel import Kernel
from hutch._sandbox.lifecycle.core import Core

_INTERRUPTED = 128 + signals.SIGINT
_TIME_TO_START = 60.0
_TIME_TO_STOP = 2.0
_BEGAN_AND_DONE = (("began", "}"), ("done", ","))


class RunningCell:
    def __init__(
        self,
        core: Core,
        connection: Connection,
        kernel: Kernel,
        job: CommandJob,
        report: CellReport,
    ) -> None:
        self.execution = Execution(
            core, connection, job, stop=self._stop, cpu_time=kernel.meter.cpu_time
        )
        self._kernel = kernel
        self._job = job
        self._report = report
        self._timers = contextlib.ExitStack()
        self._clock_started = False
        self._output = OutputQueue()
        self._submitted = self._began = self._stopping = self._killed = self._over = False
        self._started_at = self._ended_at = time.monotonic()

    async def run(self, request: bytes) -> Result:
        """If this is cancelled or fails, the cell is stopped first."""
        execution, job = self.execution, self._job
        assert isinstance(job.what, str)
        try:
            await execution.begin(job.what)
            # Threads work between cells too.
            is_limited = bool(limits_of(job.policy).cpu_time or self._kernel.calls)
            await self._kernel.meter.reset(measure_now=is_limited)
            execution.stop_if_cancelled()
            if not self._over:
                self._submit(request)
            return await self._follow()
        except (Exception, asyncio.CancelledError):
            execution.abandon()
            await execution.emit_finished(await self._follow())
            raise
        finally:
            execution.cancel_tasks()
            if not self._over:  # cancelled again as it was stopping
                self._kernel.process.kill()
                self._end()

    async def receive(self, stream: StreamName, data: bytes) -> None:
        await self._output.put(stream, data)

    def on_message(self, message: Message) -> None:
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

    def _submit(self, request: bytes) -> None:
        kernel = self._kernel
        kernel.consumer, self._submitted = self, True
        kernel.cells += 1
        if kernel.exit.done():
            self._end()
            return
        kernel.process.mark()
        markers = (f'{{"say":"{say}","cell":{kernel.cells}{end}' for say, end in _BEGAN_AND_DONE)
        max_wait = kernel.calls.waiting.max_wait if kernel.calls else 0.0
        kernel.meter.set_deadline(deadline_of(self._job.policy, max_wait, *markers), self._expire)
        event_loop.background(kernel.submit(request))
        if kernel.ready:
            self._start_clock()
        else:
            self._later(_TIME_TO_START, self._on_start_timeout)

    def _start_clock(self) -> None:
        if not self._clock_started:
            self._clock_started, self._started_at = True, time.monotonic()
            waiting = self._kernel.calls.waiting if self._kernel.calls else None
            self._kernel.meter.enforce_limits(self.execution, waiting, until=self._timers)

    def _expire(self, why: Status) -> None:
        self.execution.stop(why)
        self._kernel.process.signal(signals.SIGCONT)  # in case it was being stopped already

    def _on_start_timeout(self) -> None:
        if not self._clock_started:
            self.execution.stop(Status.TIMEOUT)

    def _stop(self) -> None:
        if self._stopping or self._over:
            return
        self._stopping = True
        self._output.disable_backpressure()
        if not self._submitted:
            self._end()
            return
        self._interrupt()
        self._later(_TIME_TO_STOP / 2, self._interrupt)  # a bare `except` may swallow one
        self._later(_TIME_TO_STOP, self.kill)

    def _interrupt(self) -> None:
        if self._began:  # until then the kernel would ignore it
            self._kernel.process.signal(signals.SIGINT)
            self._kernel.process.signal(signals.SIGCONT)
            self._kernel.process.kill_unmarked()

    def _end(self) -> None:
        self._over, self._ended_at = True, time.monotonic()
        self._kernel.consumer = None
        if self._stopping and self._submitted and self._kernel.calls:
            self._kernel.calls.cancel_all()
        self._timers.close()
        self._output.close()

    async def _follow(self) -> Result:
        await self._output.relay(self.execution)
        ended = await self._exit()
        await self.execution.finish()
        return make_result(self.execution, ended)

    async def _exit(self) -> Exit:
        """The peak is the kernel's, as a cell's memory includes what earlier ones left."""
        meter, duration = self._kernel.meter, self._ended_at - self._started_at
        if not self._submitted:
            return Exit(_INTERRUPTED, 0.0, Usage(0.0), frozenset())
        if (code := self._report.exit_code) is not None:
            return await meter.exit(_INTERRUPTED if self._stopping else code, duration)
        ended = meter.last_exit(duration, by_hutch=self._killed)
        return ended._replace(exit_code=ended.exit_code or (_INTERRUPTED if self._stopping else 0))

    def _later(self, delay: float, action: Callable[[], object]) -> None:
        self._timers.callback(pause_aware_timer.Timer(delay, action).cancel)
