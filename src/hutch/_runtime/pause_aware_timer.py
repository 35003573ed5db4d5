"""Pause-aware timers for reply timeouts, which discount time that the caller was not running.

The caller may be stopped, or another of its threads may hold the GIL. A plain timer then fires
with the reply still unread. These wait in halves, so a pause costs at most half of what is left.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

GRACE = 1.0
"""Seconds past a timeout by which the guest or server should have enforced it."""
_LAST_STEP = 0.005


class Timer:
    def __init__(self, seconds: float, on_expiry: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_expiry = on_expiry
        self._seconds = seconds
        self._step(seconds)

    def cancel(self) -> None:
        self._handle.cancel()

    def elapsed(self) -> float:
        now = min(self._loop.time(), self._handle.when())
        return self._seconds - self._left + now - self._since

    def _step(self, left: float) -> None:
        self._left, self._since = left, self._loop.time()
        if left <= _LAST_STEP:
            self._handle = self._loop.call_later(left, self._on_expiry)
        else:
            self._handle = self._loop.call_later(left / 2, self._step, left / 2)


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`."""
    async with asyncio.timeout(None) as scope:
        timer = Timer(seconds, lambda: scope.reschedule(0))
        try:
            yield
        finally:
            timer.cancel()


async def sleep(seconds: float) -> None:
    while seconds > _LAST_STEP:
        await asyncio.sleep(seconds := seconds / 2)
    await asyncio.sleep(seconds)
