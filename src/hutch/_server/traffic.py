"""How long a server waits for its clients, and how much memory it holds for them meanwhile.

One rule serves heads, bodies and replies. A transfer lags while the server waits for its client,
and catches up as bytes move. Too much lag ends it; so does a little, if its memory is needed.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hutch._runtime import event_loop

TICK = 0.1
STALL = 2.0

_MIN_RATE = 16 * 2**10  # bytes a second
_SMALL = 64 * 2**10  # no more than a connection's own buffers, so it never waits for the budget
_UNREAD_REPLIES = 128 * 2**20


class Traffic:
    def __init__(self, body_budget: int) -> None:
        self.bodies = Budget(body_budget, "requests")
        self.replies = Budget(_UNREAD_REPLIES, "unread replies")
        self.waiting: set[Transfer] = set()

    async def supervise(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            for transfer in list(self.waiting):
                transfer.lag += TICK  # not wall time: a busy event loop must not count as lag
                if transfer.lag > transfer.max_lag:
                    transfer.abort()
            self.bodies.evict_stalled()
            self.replies.evict_stalled()


class Transfer:
    """What passes between the server and a client for one request, or the wait for a request."""

    def __init__(self, traffic: Traffic, stall: float = STALL) -> None:
        self.traffic = traffic
        self.lag = 0.0
        self.max_lag = math.inf
        self.closed = False
        self._stall = stall
        self._interrupt: Callable[[], object] = lambda: None

    @property
    def is_waiting(self) -> bool:
        return self in self.traffic.waiting

    @property
    def is_stalled(self) -> bool:
        return self.is_waiting and self.lag > self._stall

    def start_waiting(self, interrupt: Callable[[], object], max_lag: float = math.inf) -> None:
        self._interrupt, self.max_lag = interrupt, max_lag
        self.traffic.waiting.add(self)

    @contextmanager
    def waiting(self, interrupt: Callable[[], object], max_lag: float = math.inf) -> Iterator[None]:
        self.start_waiting(interrupt, max_lag)
        try:
            yield
        finally:
            self.traffic.waiting.discard(self)

    def advance(self, moved: int) -> None:
        """Lag never goes below zero, so a fast start does not offset a later stall."""
        self.lag = max(0.0, self.lag - moved / _MIN_RATE)

    def abort(self) -> None:
        self.close()
        self._interrupt()

    def close(self) -> None:
        self.traffic.waiting.discard(self)
        self.traffic.bodies.hold(self, 0)
        self.traffic.replies.hold(self, 0)
        self.closed = True


class Budget:
    """Bytes that transfers hold. The last one admitted may overshoot, so that any can fit."""

    def __init__(self, size: int, purpose: str) -> None:
        self.held = 0
        self._size = size
        self._purpose = purpose
        self._shares: dict[Transfer, int] = {}

    def share(self, transfer: Transfer) -> int:
        return self._shares.get(transfer, 0)

    def hold(self, transfer: Transfer, size: int) -> None:
        """Set its share, whether or not there is room."""
        self.held -= self._shares.pop(transfer, 0)
        if size and not transfer.closed:
            self._shares[transfer] = size
            self.held += size

    def try_hold(self, transfer: Transfer, size: int) -> bool:
        if fits := size <= _SMALL or self.held - self.share(transfer) < self._size:
            self.hold(transfer, size)
        return fits

    async def reserve(self, transfer: Transfer, size: int) -> None:
        while not self.try_hold(transfer, size):
            await asyncio.sleep(TICK)

    async def wait_for_room(self) -> None:
        while self.held >= self._size:
            await asyncio.sleep(TICK)

    def evict_stalled(self) -> None:
        if self.held < self._size:
            return
        stalled = sorted((each for each in self._shares if each.is_stalled), key=self.share)
        while stalled and self.held >= self._size:
            event_loop.log.warning(
                "a stalled client was dropped, to make room for %s", self._purpose
            )
            stalled.pop().abort()
