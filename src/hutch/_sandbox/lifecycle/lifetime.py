"""Whether a sandbox has begun, is idle or has ended, and the timers that end it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from hutch._model.backend import Connection
from hutch._model.error_text import quote
from hutch._model.errors import SandboxClosedError
from hutch._model.optional_protocols import Freezable, optional
from hutch._runtime import event_loop
from hutch._sandbox.options import Setup

if TYPE_CHECKING:
    from hutch._model.events import Reason

_WHY_CLOSED = {
    "closed": "is closed",
    "ttl": "reached its ttl",
    "idle_timeout": "was idle for longer than its idle_timeout",
    "lost": "was lost",
    "released": "was released to its pool",
}


class Lifetime:
    def __init__(self, sandbox_id: str, setup: Setup) -> None:
        self.begun = False
        self.reason: Reason | None = None
        """Why it ended."""
        self.busy = 0
        self._sandbox_id = sandbox_id
        self._setup = setup
        self._pid = os.getpid()
        self._expire: Callable[[Reason], None] | None = None
        self._freezer: Freezable | None = None
        self._timers: dict[Reason, asyncio.TimerHandle] = {}
        self._became_idle: asyncio.Future[None] | None = None
        self._external_waits: dict[asyncio.Timeout, asyncio.Future[None]] = {}

    @property
    def belongs_to_parent(self) -> bool:
        return os.getpid() != self._pid

    def raise_if_ended(self) -> None:
        if self.belongs_to_parent:
            raise SandboxClosedError("this sandbox belongs to the parent process; start a new one")
        if self.reason:
            problem = f"sandbox {quote(self._sandbox_id)} {_WHY_CLOSED[self.reason]}"
            raise SandboxClosedError(f"{problem}; start a new one") from None

    def begin(self, expire: Callable[[Reason], None], connection: Connection) -> None:
        self.begun, setup = True, self._setup
        if (setup.ttl or setup.idle_timeout) and not setup.detach:  # a server keeps its own time
            self._expire, self._freezer = expire, optional(connection, Freezable)
            self._set_timer("ttl", setup.ttl)

    def undo_begin(self) -> None:
        self.begun = False
        self._stop_timers()

    def end(self, reason: Reason) -> None:
        self.reason = reason
        self._stop_timers()
        for work in self._external_waits:
            work.reschedule(0)

    def mark_busy(self) -> None:
        """It is not idle until `unmark_busy`."""
        self.busy += 1
        if self._timers:
            self._cancel_timer("idle_timeout")

    def unmark_busy(self) -> None:
        self.busy -= 1
        if not self.busy:
            self._set_timer("idle_timeout", self._setup.idle_timeout)
            if self._became_idle:
                event_loop.settle(self._became_idle, None)

    def when_idle(self) -> asyncio.Future[None]:
        self._became_idle = asyncio.get_running_loop().create_future()
        return self._became_idle

    @asynccontextmanager
    async def while_open(self) -> AsyncIterator[None]:
        """Cancel the block when the sandbox ends, if what it waits for is outside."""
        self.raise_if_ended()
        work = asyncio.timeout(None)
        self._external_waits[work] = event_loop.loop().create_future()
        try:
            async with work:
                yield
        except TimeoutError:
            self.raise_if_ended()
            raise
        finally:
            self._external_waits.pop(work).set_result(None)

    async def wait_for_cancelled_blocks(self) -> None:
        if self._external_waits:
            await asyncio.gather(*self._external_waits.values())

    def _set_timer(self, reason: Reason, seconds: float | None) -> None:
        if seconds is not None and self._expire:
            self._timers[reason] = event_loop.loop().call_later(seconds, self._expire, reason)
            self._share_expiry()

    def _cancel_timer(self, reason: Reason) -> None:
        if timer := self._timers.pop(reason, None):
            timer.cancel()
            self._share_expiry()

    def _stop_timers(self) -> None:
        self._expire = self._freezer = None  # first, so that frozen code is not thawed
        for reason in list(self._timers):
            self._cancel_timer(reason)

    def _share_expiry(self) -> None:
        """So that the code stops on time even if this process is stalled."""
        if self._freezer:
            soonest = min((timer.when() for timer in self._timers.values()), default=None)
            self._freezer.freeze_after(soonest and soonest - event_loop.loop().time())
