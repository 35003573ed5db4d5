"""A timeout that stands still while the code waits for the host's functions."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable

from hutch._backends import reactor
from hutch._model.errors import HutchError
from hutch._model.policy import Policy

_SHORTEST_CHECK = 0.02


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
    """Calls `expire` when `timeout` is used up.

    Code can keep a call pending while it works on. So the waiting that is forgiven has a bound,
    and the code never gets more CPU time than `timeout` would have allowed it without any.
    """

    def __init__(
        self,
        policy: Policy,
        waiting: Waiting | None,
        cpu_time: Callable[[], Awaitable[float]],
        expire: Callable[[], object],
    ) -> None:
        self._policy = policy
        self._waiting = waiting
        self._cpu_time = cpu_time
        self._expire = expire
        self._began = time.monotonic()
        self._waited_before = waiting.total() if waiting else 0.0
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None
        if timeout := policy._limits.timeout:
            self._pending = reactor.loop().call_later(timeout, self._on_deadline, timeout)

    def cancel(self) -> None:
        if self._pending:
            self._pending.cancel()

    def _on_deadline(self, timeout: float) -> None:
        if self._waiting and self._waiting.total() > self._waited_before:
            self._pending = reactor.background(self._run_over(timeout, self._waiting))
        else:
            self._expire()

    async def _run_over(self, timeout: float, waiting: Waiting) -> None:
        cpus = self._policy._limits.cpus or os.cpu_count() or 1
        while True:
            try:
                worked = await self._cpu_time() / cpus
            except HutchError:
                break
            forgiven = min(waiting.total() - self._waited_before, waiting.most)
            left = timeout - max(time.monotonic() - self._began - forgiven, worked)
            if left <= 0:
                break
            await asyncio.sleep(max(left, _SHORTEST_CHECK))
        self._expire()
