"""Splitting a side channel into lines. The code can write whatever it likes there."""

import asyncio
import time
from collections.abc import Callable

_MIN_LENGTH = len("idle 1")  # the shortest message that a shell or a kernel sends
_TIME_SLICE = 0.002


class LineSplitter:
    """Skips those that are too long."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._partial: bytearray | None = bytearray()

    async def feed(self, data: bytes, take: Callable[[bytearray], object]) -> None:
        """Call `take` with each line that `data` completes."""
        since = time.thread_time()
        *ends, rest = data.split(b"\n")
        for end in [*ends[:1], *(each for each in ends[1:] if len(each) >= _MIN_LENGTH)]:
            self._extend(end)
            line, self._partial = self._partial, bytearray()
            if line:
                take(line)
            if (spent := time.thread_time() - since) > _TIME_SLICE:
                await asyncio.sleep(spent)  # a flood must not starve other sandboxes
                since = time.thread_time()
        self._extend(rest)

    def _extend(self, data: bytes) -> None:
        if self._partial is not None and len(self._partial) + len(data) <= self._max_length:
            self._partial += data
        else:
            self._partial = None
