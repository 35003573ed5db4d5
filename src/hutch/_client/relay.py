"""One connection inside a sandbox, carried over the channel to a socket pair of the host's."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from hutch._client.channel import ClientExchange
from hutch._runtime import event_loop
from hutch._runtime.process_state import closed_on_fork
from hutch._wire import framing


class Relay:
    """Each direction forwards what it has read before reading more, so buffers stay bounded."""

    def __init__(self, exchange: ClientExchange) -> None:
        self.socket, self._own_end = map(closed_on_fork, socket.socketpair())
        """The user of the relay must close `socket`."""
        for end in (self.socket, self._own_end):
            end.setblocking(False)
        self._exchange = exchange
        self._loop = asyncio.get_running_loop()
        self._sending = event_loop.background(self._send_all())
        self.task = event_loop.background(self._receive_all())
        """Lasts as long as the connection. Cancelling it closes the connection."""
        self.task.add_done_callback(self._end)

    def stop_reading(self) -> None:
        """Its user will read no more. What it has sent still arrives."""
        self._exchange.notify({"do": "let_go"})

    async def _send_all(self) -> None:
        with suppress(OSError):
            while data := await self._loop.sock_recv(self._own_end, framing.CHUNK):
                await self._exchange.send(framing.DATA, data, untimed=True)
        self._exchange.end()

    async def _receive_all(self) -> None:
        while frame := await self._exchange.receive(untimed=True):
            kind, payload = frame
            try:
                if kind == framing.DATA:
                    await self._loop.sock_sendall(self._own_end, payload)
                elif kind == framing.END:
                    self._own_end.shutdown(socket.SHUT_WR)
                else:
                    self._exchange.transport.lose(
                        "its guest sent a stream something other than bytes"
                    )
            except OSError:
                self.stop_reading()

    def _end(self, _: object) -> None:
        self._exchange.abandon()
        self._sending.cancel()
        self._sending.add_done_callback(lambda _: self._own_end.close())


@asynccontextmanager
async def relayed_socket(
    slots: asyncio.Semaphore, open_relay: Callable[[], Awaitable[Relay]]
) -> AsyncIterator[socket.socket]:
    """The connection holds one of `slots` until it has ended, which may be after the block."""
    await slots.acquire()
    try:
        relay = await open_relay()
    except BaseException:
        slots.release()
        raise
    relay.task.add_done_callback(lambda _: slots.release())
    try:
        yield relay.socket
    finally:
        relay.stop_reading()
