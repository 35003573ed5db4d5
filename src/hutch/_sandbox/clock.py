"""The host's own timeout for a cell, a shell's command, or a command that can call the host."""

import os
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from hutch._backends import patience, reactor
from hutch._backends.interface import Process
from hutch._model.deadlines import Deadline, KeepsDeadlines
from hutch._model.errors import HutchError
from hutch._model.policy import Policy
from hutch._model.result import Status

if TYPE_CHECKING:
    import asyncio

_SHORTEST_CHECK = 0.02


def deadline_of(policy: Policy, max_wait: float, begins: str = "", ends: str = "") -> Deadline:
    limits = policy._limits
    return Deadline(limits.timeout, limits.cpu_time, limits.cpus, max_wait, begins, ends)


class Waiting:
    """Adds up the time during which at least one call was being answered."""

    def __init__(self, most: float) -> None:
        self.most = most
        self._calls = 0
        self._since = self._total = 0.0

    def __enter__(self) -> None:
        self._total, self._since = self.total(), time.monotonic()
        self._calls += 1

    def __exit__(self, *_: object) -> None:
        self._total, self._since = self.total(), time.monotonic()
        self._calls -= 1

    def total(self) -> float:
        return self._total + (time.monotonic() - self._since if self._calls else 0.0)


class Clock:
    """Calls `stop` when `timeout` is used up, or later if the backend should have acted by then.

    It stands still while the code waits for the host's functions. Code can keep a call pending
    while it works on. So the waiting that is forgiven has a bound, and the code never gets more
    CPU time than `timeout` would have allowed it without any.
    """

    def __init__(
        self,
        process: Process,
        policy: Policy,
        waiting: Waiting | None,
        cpu_time: Callable[[], Awaitable[float]],
        stop: Callable[[Status], object],
    ) -> None:
        self._policy = policy
        self._waiting = waiting
        self._cpu_time = cpu_time
        self._stop = stop
        self._waited_before = waiting.total() if waiting else 0.0
        self._pending: patience.Timer | asyncio.Task[None] | None = None
        if timeout := policy._limits.timeout:
            self._allowed = timeout + patience.GRACE * isinstance(process, KeepsDeadlines)
            self._pending = patience.Timer(self._allowed, self._on_deadline)

    def cancel(self) -> None:
        if self._pending:
            self._pending.cancel()

    def _on_deadline(self) -> None:
        if self._waiting and self._waiting.total() > self._waited_before:
            self._pending = reactor.background(self._run_over(self._waiting))
        else:
            self._stop(Status.TIMEOUT)

    async def _run_over(self, waiting: Waiting) -> None:
        cpus, elapsed = self._policy._limits.cpus or os.cpu_count() or 1, self._allowed
        while True:
            try:
                worked = await self._cpu_time() / cpus
            except HutchError:
                break
            forgiven = min(waiting.total() - self._waited_before, waiting.most)
            if (left := self._allowed - max(elapsed - forgiven, worked)) <= 0:
                break
            elapsed += (step := max(left, _SHORTEST_CHECK))
            await patience.sleep(step)
        self._stop(Status.TIMEOUT)
