"""Byte streams with no queue of their own: nothing more is read until the last chunk is written."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from hutch._runtime import event_loop

# h11 copies each chunk, and from 128 KiB malloc may map new pages for a copy.
CHUNK_SIZE = 96 * 2**10

_T = TypeVar("_T")
_LINGER = 2


class Stream:
    """A non-blocking socket, which its creator closes. A read that is cancelled loses nothing."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._unread = b""

    async def read(self) -> bytes:
        """Empty at the end."""
        await asyncio.sleep(0)  # a fast peer must not starve the loop and its deadlines
        data, self._unread = self._unread, b""
        return data or await self._receive()

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def peek(self) -> bytes:
        self.unread(data := await self.read())
        return data

    async def read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := await self.read()):
                raise ConnectionResetError
            data += chunk
        self.unread(bytes(data[size:]))
        return bytes(data[:size])

    async def write(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def finish(self) -> None:
        """Shut down the write side."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def linger(self) -> None:
        """Closing with input unread resets a connection, and the peer may lose the last reply."""
        with suppress(OSError):
            async with asyncio.timeout(_LINGER):
                await self.finish()
                while await self.read():
                    pass

    def is_idle(self) -> bool:
        """Whether the peer has neither written nor closed."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not self._unread
        return False

    async def _receive(self) -> bytes:
        while True:
            with suppress(BlockingIOError):
                return self._socket.recv(CHUNK_SIZE)
            await event_loop.readable(self._socket.fileno(), None)


class TlsStream(Stream):
    """TLS over a stream whose first bytes may have been read already, which asyncio's cannot be."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        """Without a `server_name`, this is the server's end."""
        super().__init__(inner._socket)
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._writing = asyncio.Lock()

    async def handshake(self) -> "TlsStream":
        await self._drive(self._tls.do_handshake)
        await self._flush()
        return self

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        with suppress(ssl.SSLError):  # it would wait for the peer's close_notify
            self._tls.unwrap()
        with suppress(OSError):
            await self._flush()
        await self._inner.finish()

    async def _receive(self) -> bytes:
        try:
            return await self._drive(lambda: self._tls.read(CHUNK_SIZE))
        except (ssl.SSLZeroReturnError, ssl.SSLEOFError):  # HTTP's framing tells a cut from an end
            return b""

    async def _drive(self, step: Callable[[], _T]) -> _T:
        while True:
            with suppress(ssl.SSLWantReadError):
                return step()
            if self._outgoing.pending:
                await self._flush()
            if data := await self._inner.read():
                self._incoming.write(data)
            else:
                self._incoming.write_eof()

    async def _flush(self) -> None:
        async with self._writing:
            await self._inner.write(self._outgoing.read())


def is_reserved_fd(sock: socket.socket) -> bool:
    """Whether it took one of the last quarter of this process's descriptors, given lowest first.

    Those are for the caller, whose own work must not fail because the code opens connections.
    """
    return hasattr(os, "sysconf") and 0 < os.sysconf("SC_OPEN_MAX") * 3 // 4 <= sock.fileno()


async def splice(client: Stream, server: Stream) -> None:
    """Copy both ways until both have ended."""

    async def upload() -> None:
        while data := await client.read():
            try:
                await server.write(data)
            except OSError:  # it reads no more, but its answer may be on the way all the same
                return
        await server.finish()

    async def download() -> None:
        while data := await server.read():
            await client.write(data)
        await client.finish()

    await race(upload(), download(), until=asyncio.FIRST_EXCEPTION)


async def race(
    *coroutines: Coroutine[Any, Any, object], until: str = asyncio.FIRST_COMPLETED
) -> int:
    """Return the index of the first to end, or raise its error. The rest have stopped by then."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in filter(done.__contains__, tasks):
        task.result()
    return min(map(tasks.index, done))
