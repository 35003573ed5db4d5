"""A running command or cell: its output so far, what stopped it, and its events."""

import asyncio
from collections.abc import Awaitable, Callable

from hutch._model.backend import Connection
from hutch._model.policy import limits_of
from hutch._model.result import Result, Status
from hutch._runtime import event_loop
from hutch._sandbox.exec.limit_alerts import LimitAlerts
from hutch._sandbox.exec.options import Cancel, CommandJob, StreamName
from hutch._sandbox.exec.output import HeadAndTail, new_decoder
from hutch._sandbox.lifecycle.core import Core

_STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
_CANCEL_POLL = 0.01  # a threading.Event cannot be awaited


class Execution:
    """`stop` ends the command early, and `cpu_time` reads its use."""

    def __init__(
        self,
        core: Core,
        connection: Connection,
        job: CommandJob,
        *,
        stop: Callable[[], object],
        cpu_time: Callable[[], Awaitable[float]],
    ) -> None:
        self.core = core
        self.job = job
        limit = limits_of(job.policy).max_output
        self.output = {"stdout": HeadAndTail(limit), "stderr": HeadAndTail(limit)}
        self.evidence: set[Status] = set()
        self._stop = stop
        self._listener = job.listener
        self._id = next(core.events.command_ids)
        self._decoders = {name: new_decoder() for name in _STREAMS} if job.listener else {}
        self._tasks: list[asyncio.Task[None]] = []
        self._alerts: LimitAlerts | None = None
        if core.events.has_hook:
            self._alerts = LimitAlerts(core.events, connection, cpu_time, job.policy, self._id)

    async def begin(self, command: str | tuple[str, ...]) -> None:
        if self.job.cancel is not None:
            self._tasks.append(event_loop.background(self._stop_when_set(self.job.cancel)))
        await self.core.events.emit("CommandStarted", command_id=self._id, command=command)
        if self._alerts:
            self._tasks.append(event_loop.background(self._alerts.watch()))

    def stop(self, why: Status) -> None:
        self.evidence.add(why)
        self._stop()

    def stop_if_cancelled(self) -> None:
        """Without waiting for the next poll, so that a command cancelled early never starts."""
        if self.job.cancel is not None and self.job.cancel.is_set():
            self.stop(Status.CANCELLED)

    def abandon(self) -> None:
        """Stop it for a caller that has gone, and so gets no more output."""
        self._listener = None
        self.stop(Status.CANCELLED)

    async def add(self, stream: StreamName, data: bytes) -> None:
        kept = self.output[stream]
        kept.add(data)
        if kept.truncated and self.job.policy.on_output_limit == "kill":
            self.stop(Status.OUTPUT_LIMIT)
        if self._alerts:
            await self._alerts.check("max_output", kept.size)
        if self._listener:
            await self._listener(stream, self._decoders[stream].decode(data), data)

    async def finish(self) -> None:
        """It has ended, and all its output has been added."""
        self.cancel_tasks()
        for stream, decoder in self._decoders.items():
            if self._listener and (rest := decoder.decode(b"", final=True)):
                await self._listener(stream, rest, b"")
        for line in await self.core.instance.disarm_git():  # which the next command may notice
            self.output["stderr"].add(f"hutch: {line}\n".encode(errors="replace"))

    async def emit_finished(self, result: Result) -> None:
        if self._alerts:
            await self._alerts.finish(result)
        await self.core.events.emit("CommandFinished", command_id=self._id, result=result)

    def cancel_tasks(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    async def _stop_when_set(self, cancel: Cancel) -> None:
        while not cancel.is_set():
            await asyncio.sleep(_CANCEL_POLL)
        self.stop(Status.CANCELLED)
