"""A number of places, and a bounded queue for them: first come, first served."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from hutch._backends.remote.forms import OverloadedError

_LONGEST_ADVICE = 60
_WEIGHT_OF_NEWEST = 0.1


class Gate:
    def __init__(
        self, places: int, queue: int, patience: float, on_wait: Callable[[float], object]
    ) -> None:
        self.places = places
        self.inside = self.waiting = 0
        self._queue = queue
        self._patience = patience
        self._on_wait = on_wait
        self._free = asyncio.Semaphore(places)
        self._usual_stay = 1.0

    @property
    def retry_after(self) -> int:
        """The seconds that the present queue is likely to take."""
        likely = self._usual_stay * (self.waiting + 1) / self.places
        return min(max(math.ceil(likely), 1), _LONGEST_ADVICE)

    @asynccontextmanager
    async def place(self, *, admitted: bool = False) -> AsyncIterator[None]:
        """What has been `admitted` through another gate is not turned away from this one."""
        came = time.monotonic()
        if self._free.locked() and self.waiting >= self._queue and not admitted:
            raise OverloadedError("the server's queue is full; try again, with fewer at once")
        self.waiting += 1
        try:
            async with asyncio.timeout(None if admitted else self._patience):
                await self._free.acquire()
        except TimeoutError:
            raise OverloadedError(
                f"no worker came free in {self._patience:g} s; try again, with fewer at once"
            ) from None
        finally:
            self.waiting -= 1
        entered = time.monotonic()
        self.inside += 1
        try:
            self._on_wait(entered - came)
            yield
        finally:
            self.inside -= 1
            self._free.release()
            self._usual_stay += _WEIGHT_OF_NEWEST * (time.monotonic() - entered - self._usual_stay)
