"""Cutting a side channel into lines. The code can write whatever it likes there."""

import asyncio
import time
from collections.abc import Callable

_SHORTEST = len("idle 1")  # of all that a shell or a kernel has to say
_LONGEST_STINT = 0.002


class Lines:
    """Skips those that are too long."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._partial: bytearray | None = bytearray()

    async def feed(self, data: bytes, take: Callable[[bytearray], object]) -> None:
        """Call `take` with each line that `data` completes."""
        since = time.thread_time()
        *ends, rest = data.split(b"\n")
        for end in [*ends[:1], *(each for each in ends[1:] if len(each) >= _SHORTEST)]:
            self._extend(end)
            line, self._partial = self._partial, bytearray()
            if line:
                take(line)
            if (spent := time.thread_time() - since) > _LONGEST_STINT:
                await asyncio.sleep(spent)  # a flood must not hold up other sandboxes
                since = time.thread_time()
        self._extend(rest)

    def _extend(self, data: bytes) -> None:
        if self._partial is not None and len(self._partial) + len(data) <= self._longest:
            self._partial += data
        else:
            self._partial = None
