"""One command in a sandbox: its input, its output, what stops it, and its result."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal, Protocol

from hutch._model.backend import Connection, Process
from hutch._model.operations import Exit, Output
from hutch._model.policy import Policy, limits_of
from hutch._model.result import LIMIT_NAMES, Result, Status, decide_status
from hutch._runtime import event_loop
from hutch._sandbox.core import Core
from hutch._sandbox.exec.limit_alerts import LimitAlerts
from hutch._sandbox.exec.output import HeadAndTail, new_decoder
from hutch._sandbox.sources import Source, feed

StreamName = Literal["stdout", "stderr"]
Listener = Callable[[StreamName, str, bytes], Awaitable[object]]
"""Gets each piece of output as text and exactly. The command waits while it does."""

_CANCEL_POLL = 0.01  # a threading.Event cannot be awaited


class Cancel(Protocol):
    def is_set(self) -> bool: ...


class Execution:
    """What is known of a command so far. `stop` ends it early, and `cpu_time` reads its use."""

    def __init__(
        self,
        core: Core,
        connection: Connection,
        policy: Policy,
        *,
        stop: Callable[[], object],
        cpu_time: Callable[[], Awaitable[float]],
        listener: Listener | None = None,
    ) -> None:
        self._core = core
        self._policy = policy
        self._stop = stop
        self._listener = listener
        self._id = next(core.command_ids)
        self._kept = {
            name: HeadAndTail(limits_of(policy).max_output) for name in ("stdout", "stderr")
        }
        self._decoders = {name: new_decoder() for name in self._kept} if listener else {}
        self._alerts = (
            LimitAlerts(core, connection, cpu_time, policy, self._id) if core.hook else None
        )
        self._tasks: list[asyncio.Task[None]] = []
        self.evidence: set[Status] = set()

    async def begin(self, command: str | tuple[str, ...], cancel: Cancel | None) -> None:
        if cancel is not None:
            self._tasks.append(event_loop.background(self._stop_when_set(cancel)))
        await self._core.emit("CommandStarted", command_id=self._id, command=command)
        if self._alerts:
            self._tasks.append(event_loop.background(self._alerts.watch()))

    def stop(self, why: Status) -> None:
        self.evidence.add(why)
        self._stop()

    def drop_listener(self) -> None:
        """Stop passing output to the listener."""
        self._listener = None

    async def add(self, stream: StreamName, data: bytes) -> None:
        kept = self._kept[stream]
        kept.add(data)
        if kept.truncated and self._policy.on_output_limit == "kill":
            self.stop(Status.OUTPUT_LIMIT)
        if self._alerts:
            await self._alerts.check("max_output", kept.size)
        if self._listener:
            await self._listener(stream, self._decoders[stream].decode(data), data)

    async def finish(self, ended: Exit) -> Result:
        self.cancel_tasks()
        stream: StreamName
        for stream in ("stdout", "stderr"):
            if self._listener and (rest := self._decoders[stream].decode(b"", final=True)):
                await self._listener(stream, rest, b"")
        for line in await self._core.disarm_git():  # which the next command may notice
            self._kept["stderr"].add(f"hutch: {line}\n".encode(errors="replace"))
        assert self._core.backend
        evidence = ended.evidence | self.evidence
        truncated = any(kept.truncated for kept in self._kept.values())
        met = evidence | ended.also_met | ({Status.OUTPUT_LIMIT} if truncated else set())
        return Result(
            status=decide_status(ended.exit_code, evidence),
            exit_code=ended.exit_code,
            stdout_bytes=self._kept["stdout"].value(),
            stderr_bytes=self._kept["stderr"].value(),
            truncated=truncated,
            duration=ended.duration,
            usage=ended.usage,
            backend=self._core.backend,
            enforced=self._enforced(),
            limits_hit=frozenset(LIMIT_NAMES[each] for each in met if each in LIMIT_NAMES),
        )

    async def emit_finished(self, result: Result) -> None:
        if self._alerts:
            await self._alerts.finish(result)
        await self._core.emit("CommandFinished", command_id=self._id, result=result)

    def cancel_tasks(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    def _enforced(self) -> frozenset[str]:
        if self._policy is self._core.policy:
            return self._core.enforced
        limits = limits_of(self._policy)
        own = {name: getattr(limits, name) for name in ("timeout", "cpu_time", "max_output")}
        own["on_output_limit"] = limits.max_output
        return self._core.enforced - own.keys() | {name for name in own if own[name] is not None}

    async def _stop_when_set(self, cancel: Cancel) -> None:
        while not cancel.is_set():
            await asyncio.sleep(_CANCEL_POLL)
        self.stop(Status.CANCELLED)


async def follow(
    process: Process,
    execution: Execution,
    command: str | tuple[str, ...],
    stdin: Source | None,
    cancel: Cancel | None,
    on_side: Callable[[bytes], Awaitable[None]] | None = None,
) -> Result:
    """Relay a process's I/O until it exits. On cancellation or failure, it is ended first."""
    feeding = None if stdin is None else event_loop.background(feed(process, stdin, process.kill))
    try:
        await execution.begin(command, cancel)
        result = await _drain(process, execution, on_side)
    except (Exception, asyncio.CancelledError):
        execution.drop_listener()
        execution.stop(Status.CANCELLED)
        await execution.emit_finished(await _drain(process, execution))
        raise
    finally:
        execution.cancel_tasks()
        if feeding:
            feeding.cancel()
    if feeding and feeding.done():
        feeding.result()  # the caller's own stream may have failed
    return result


async def _drain(
    process: Process,
    execution: Execution,
    on_side: Callable[[bytes], Awaitable[None]] | None = None,
) -> Result:
    while isinstance(item := await process.read(), Output):
        if item.stream != "side":
            await execution.add(item.stream, item.data)
        elif on_side:
            await on_side(item.data)
    return await execution.finish(item)
