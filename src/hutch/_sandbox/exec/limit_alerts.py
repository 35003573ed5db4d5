"""Emitting events when a command nears a limit, and when it reaches one."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from hutch._model.backend import Connection
from hutch._model.errors import HutchError
from hutch._model.policy import Policy, limits_of
from hutch._model.result import Result
from hutch._runtime import event_loop
from hutch._sandbox.lifecycle.events import Events

_THRESHOLD = 0.8
_INTERVAL = 0.05


class LimitAlerts:
    """Each limit is warned of at most once for a command."""

    def __init__(
        self,
        events: Events,
        connection: Connection,
        cpu_time: Callable[[], Awaitable[float]],
        policy: Policy,
        command_id: int,
    ) -> None:
        self._events = events
        self._connection = connection
        self._cpu_time = cpu_time
        self._limits = limits_of(policy)
        self._command_id = command_id
        self._warned: set[str] = set()
        self._polling: asyncio.Task[None] | None = None

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            self._polling = event_loop.background(self._poll(running=True))
            await asyncio.shield(self._polling)  # a warning is never dropped half way

    async def check(self, limit: str, current: float | None) -> None:
        maximum = getattr(self._limits, limit)
        if maximum and current and current >= _THRESHOLD * maximum and limit not in self._warned:
            self._warned.add(limit)
            await self._events.emit(
                "LimitWarning",
                command_id=self._command_id,
                limit=limit,
                current=current,
                maximum=maximum,
            )

    async def finish(self, result: Result) -> None:
        """A quick command can pass the threshold between two polls."""
        if self._polling:
            await self._polling
        await self._poll(running=False)
        await self.check("cpu_time", result.usage.cpu_time)
        if "memory" in result.limits_hit:  # the peak alone will not do: it counts cached files
            await self.check("memory", result.usage.peak_memory)
        for limit in sorted(result.limits_hit & {"processes", "disk"}):
            await self.check(limit, getattr(self._limits, limit))
        for limit in sorted(result.limits_hit, key=self._limits._fields.index):
            await self._events.emit(
                "LimitReached", command_id=self._command_id, limit=limit, status=result.status
            )

    async def _poll(self, *, running: bool) -> None:
        with contextlib.suppress(HutchError):  # the command itself will report that
            now = await self._connection.measure(quick=True)
            for limit in ("memory", "disk", "processes"):
                await self.check(limit, getattr(now, limit))
            if running and self._limits.cpu_time:
                await self.check("cpu_time", await self._cpu_time())
