"""Output on its way to one command or cell, from a process that outlives it."""

import asyncio
from collections import deque

from hutch._sandbox.execution import Execution, StreamName

_ROOM = 2**20  # what may wait for a slow listener before the process is held up
_LAST_ROOM = 2**22  # a command that is being stopped is not held up: past this, output is lost


class Backlog:
    def __init__(self) -> None:
        self._pieces: deque[tuple[StreamName, bytes]] = deque()
        self._size = 0
        self._news = asyncio.Event()
        self._room = asyncio.Event()
        self._holds_up = self._open = True

    async def put(self, stream: StreamName, data: bytes) -> None:
        if self._size < _LAST_ROOM:
            self._pieces.append((stream, data))
            self._size += len(data)
            self._news.set()
        while self._size > _ROOM and self._holds_up:
            self._room.clear()
            await self._room.wait()

    def stop_holding_up(self) -> None:
        self._holds_up = False
        self._room.set()

    def close(self) -> None:
        self._open = False
        self._news.set()
        self.stop_holding_up()

    async def relay(self, execution: Execution) -> None:
        """Until it is closed and empty. If this is interrupted, it may be called again."""
        while self._pieces or self._open:
            if self._pieces:
                stream, data = self._pieces.popleft()
                self._size -= len(data)
                self._room.set()
                await execution.add(stream, data)
            else:
                self._news.clear()
                await self._news.wait()
