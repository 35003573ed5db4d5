"""Moving bytes between a command's descriptors and its exchange, without ever blocking."""

from __future__ import annotations

import os

from hutch._c_modules import deque
from hutch._wire import framing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch._guest.server.channel import Exchange
    from hutch._guest.server.loop import Loop

_READ_SIZE = 64 * 1024
_LARGEST_PIPE = 1024 * 1024


class PipeWriter:
    """Writes to a descriptor as fast as it is read. Data is dropped if the reader has gone."""

    def __init__(self, loop: Loop, fd: int, on_used: Callable[[bytes], None] | None = None) -> None:
        self._loop = loop
        self.fd: int | None = fd
        self._on_used = on_used
        self._queue: deque[bytes] = deque()
        self._offset = 0
        self._finished = False

    def write(self, data: bytes) -> None:
        self._queue.append(data)
        self._flush()

    def finish(self) -> None:
        """Close once all is written."""
        self._finished = True
        self._flush()

    def discard(self) -> None:
        """Drop what has not been written yet."""
        while self._queue:
            data = self._queue.popleft()
            if self._on_used:
                self._on_used(data)
        self._offset = 0

    def close(self) -> None:
        if self.fd is not None:
            self._loop.on_writable(self.fd, None)
            os.close(self.fd)
            self.fd = None

    def _flush(self) -> None:
        while self._queue:
            data = self._queue[0]
            try:
                while self.fd is not None and self._offset < len(data):
                    self._offset += os.write(self.fd, memoryview(data)[self._offset :])
            except BlockingIOError:
                break
            except OSError:
                self.close()
            self._queue.popleft()
            self._offset = 0
            if self._on_used:
                self._on_used(data)
        if self._finished and not self._queue:
            self.close()
        elif self.fd is not None:
            self._loop.on_writable(self.fd, self._flush if self._queue else None)


class PipeReader:
    """Sends what a descriptor yields. Once the exchange is over, reads on and sends nothing.

    Reading on lets a background process outlive its command without dying of SIGPIPE.
    """

    def __init__(self, exchange: Exchange, kind: int, fd: int, after: list[PipeReader]) -> None:
        self._loop = exchange.loop
        self._fd: int | None = fd
        self._exchange = exchange
        self._kind = kind
        self._after = after
        self.tap: Callable[[bytes], bool] | None = None
        """Called with each piece first. Returns whether to send it."""
        self.resume()

    def resume(self) -> None:
        if self._fd is not None:
            self._loop.on_readable(self._fd, self._on_readable)

    def drain(self) -> None:
        """Send what has been written so far, whatever the window."""
        # By what it costs, not by reads: a terminal gives 4 KiB at a time.
        floor = self._exchange.window - _LARGEST_PIPE - _READ_SIZE
        while self._exchange.window > floor and self._exchange.open and self._forward():
            pass

    def close(self) -> None:
        if self._fd is not None:
            self._loop.on_readable(self._fd, None)
            os.close(self._fd)
            self._fd = None

    def _on_readable(self) -> None:
        if self._exchange.window > 0 or not self._exchange.open:
            self._forward()
        elif self._fd is not None:
            self._loop.on_readable(self._fd, None)

    def _forward(self) -> bool:
        if self._fd is None:
            return False
        try:
            data = os.read(self._fd, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # how a terminal ends
        if not data:
            self.close()
        elif self._exchange.open:
            for earlier in self._after:
                earlier.drain()
            if not self.tap or self.tap(data):
                self._exchange.send(self._kind, data)
        return bool(data)


def open_readers(exchange: Exchange, outputs: dict[int, int]) -> list[PipeReader]:
    """Side-channel data arrives after the output that was written before it."""
    readers: list[PipeReader] = []
    for kind, fd in outputs.items():
        readers.append(PipeReader(exchange, kind, fd, readers[:] if kind == framing.SIDE else []))
    return readers
