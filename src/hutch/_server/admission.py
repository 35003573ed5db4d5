"""Admission control: a fixed number of slots, with a bounded FIFO queue for them."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from hutch._backends.remote.serialization import OverloadedError

_MAX_RETRY_AFTER = 60
_EWMA_WEIGHT = 0.1


class AdmissionQueue:
    def __init__(
        self, slots: int, queue: int, timeout: float, on_wait: Callable[[float], object]
    ) -> None:
        self.slots = slots
        self.active = self.waiting = 0
        self._queue = queue
        self._timeout = timeout
        self._on_wait = on_wait
        self._free = asyncio.Semaphore(slots)
        self._mean_hold_time = 1.0

    @property
    def retry_after(self) -> int:
        """The seconds that the present queue is likely to take."""
        likely = self._mean_hold_time * (self.waiting + 1) / self.slots
        return min(max(math.ceil(likely), 1), _MAX_RETRY_AFTER)

    @asynccontextmanager
    async def slot(self, *, admitted: bool = False) -> AsyncIterator[None]:
        """Work already `admitted` by another queue is never rejected by this one."""
        queued_at = time.monotonic()
        if self._free.locked() and self.waiting >= self._queue and not admitted:
            raise OverloadedError("the server's queue is full; try again, with fewer at once")
        self.waiting += 1
        try:
            async with asyncio.timeout(None if admitted else self._timeout):
                await self._free.acquire()
        except TimeoutError:
            raise OverloadedError(
                f"no worker came free in {self._timeout:g} s; try again, with fewer at once"
            ) from None
        finally:
            self.waiting -= 1
        entered = time.monotonic()
        self.active += 1
        try:
            self._on_wait(entered - queued_at)
            yield
        finally:
            self.active -= 1
            self._free.release()
            self._mean_hold_time += _EWMA_WEIGHT * (
                time.monotonic() - entered - self._mean_hold_time
            )
