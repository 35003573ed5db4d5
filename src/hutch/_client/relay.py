"""One connection inside a sandbox, carried over the channel to a socket pair of the host's."""

import asyncio
import socket
from contextlib import suppress

from hutch._client.channel import Exchange, FrameTransport
from hutch._runtime import event_loop
from hutch._runtime.process_state import closed_on_fork
from hutch._wire import framing


class Relay:
    """Each direction forwards what it has read before reading more, so buffers stay bounded."""

    def __init__(self, channel: FrameTransport, exchange: Exchange) -> None:
        self.socket, self._own_end = map(closed_on_fork, socket.socketpair())
        """The user of the relay must close `socket`."""
        for end in (self.socket, self._own_end):
            end.setblocking(False)
        self._channel = channel
        self._exchange = exchange
        self._loop = asyncio.get_running_loop()
        self._sending = event_loop.background(self._inward())
        self.task = event_loop.background(self._outward())
        """Lasts as long as the connection. Cancelling it closes the connection."""
        self.task.add_done_callback(self._end)

    def let_go(self) -> None:
        """Its user will read no more. What it has sent still arrives."""
        self._exchange.notify({"do": "let_go"})

    async def _inward(self) -> None:
        with suppress(OSError):
            while data := await self._loop.sock_recv(self._own_end, framing.CHUNK):
                await self._exchange.send(framing.DATA, data, untimed=True)
        self._exchange.end()

    async def _outward(self) -> None:
        while frame := await self._exchange.receive(untimed=True):
            kind, payload = frame
            try:
                if kind == framing.DATA:
                    await self._loop.sock_sendall(self._own_end, payload)
                elif kind == framing.END:
                    self._own_end.shutdown(socket.SHUT_WR)
                else:
                    self._channel.lose("its guest sent a stream something other than bytes")
            except OSError:
                self.let_go()

    def _end(self, _: object) -> None:
        self._sending.cancel()
        self._sending.add_done_callback(lambda _: self._own_end.close())
