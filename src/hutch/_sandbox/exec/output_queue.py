"""A bounded output queue for one command or cell, fed by a process that outlives it."""

import asyncio
from collections import deque

from hutch._sandbox.exec.execution import Execution
from hutch._sandbox.exec.options import StreamName

_HIGH_WATER = 2**20  # bytes queued for a slow listener before backpressure starts
_HARD_LIMIT = 2**22  # a stopping command gets no backpressure: past this, output is lost


class OutputQueue:
    def __init__(self) -> None:
        self._pieces: deque[tuple[StreamName, bytes]] = deque()
        self._size = 0
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()
        self._backpressure = self._open = True

    async def put(self, stream: StreamName, data: bytes) -> None:
        if self._size < _HARD_LIMIT:
            self._pieces.append((stream, data))
            self._size += len(data)
            self._changed.set()
        while self._size > _HIGH_WATER and self._backpressure:
            self._drained.clear()
            await self._drained.wait()

    def disable_backpressure(self) -> None:
        self._backpressure = False
        self._drained.set()

    def close(self) -> None:
        self._open = False
        self._changed.set()
        self.disable_backpressure()

    async def relay(self, execution: Execution) -> None:
        """Until it is closed and empty. If this is interrupted, it may be called again."""
        while self._pieces or self._open:
            if self._pieces:
                stream, data = self._pieces.popleft()
                self._size -= len(data)
                self._drained.set()
                await execution.add(stream, data)
            else:
                self._changed.clear()
                await self._changed.wait()
