"""Relaying a container's attach stream to a socket, which a guest connection needs."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING

from hutch._backends.docker.api_errors import one_line
from hutch._backends.docker.engine import Stream, descriptor_of
from hutch._launch.startup_errors import check_version, protocol_error
from hutch._runtime import event_loop
from hutch._runtime.process_state import closed_on_fork
from hutch._wire import control_frames, framing

if TYPE_CHECKING:
    from hutch._wire.control_messages import ContainerReady, ContainerStart, ControlMessage, Failure
_STDOUT = 1
_HELLO = control_frames.frame(control_frames.HELLO)
_MAX_HANDSHAKE = 2**20
_STALE_RUNTIME = "restart this program; if that fails, remove the hutch-runtime-* volumes"


class NoHandshakeError(Exception):
    """The container ended before its guest had answered."""


class AttachBridge:
    """Each direction reads no more until it has passed on what it has, so buffers stay small."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._descriptor: int | None = descriptor_of(stream)
        self._pumps: list[asyncio.Task[None]] = []
        self.socket, self._own_end = map(closed_on_fork, socket.socketpair())
        self._own_end.setblocking(False)
        closed_on_fork(self)

    async def handshake(self, start: "ContainerStart") -> "ContainerReady | Failure":
        with contextlib.suppress(OSError, AssertionError):  # aiodocker's closed-stream errors
            await self._stream.write_in(_HELLO + control_frames.frame(start))
        async with contextlib.aclosing(self._control_messages()) as messages:
            check_version(await anext(messages), _STALE_RUNTIME)
            reply = await anext(messages)
        if reply["type"] != "container_ready" and reply["type"] != "failure":
            raise protocol_error(control_frames.unexpected(reply))
        return reply

    async def _control_messages(self) -> AsyncGenerator["ControlMessage", None]:
        """If the guest does not start, either stream may say why, in plain text."""
        decoder, output = framing.Decoder(_MAX_HANDSHAKE), b""
        has_frames = True
        while len(output) < _MAX_HANDSHAKE and (piece := await self._read()):
            output += piece[1]
            try:
                for frame in decoder.feed(piece[1]) if has_frames and piece[0] == _STDOUT else ():
                    yield control_frames.parse(*frame)
            except framing.ProtocolError:
                has_frames = False
        output = output.replace(_HELLO, b"")
        raise NoHandshakeError(one_line(output[-400:].decode(errors="replace")))

    def run(self, on_end: Callable[[], Awaitable[object]]) -> None:
        """If the container ends first, the socket closes only after `on_end` has finished."""
        self._pumps = [
            event_loop.background(self._pump_stdin()),
            event_loop.background(self._pump_stdout(on_end)),
        ]

    async def stop(self) -> None:
        for pump in self._pumps:
            pump.cancel()
        await asyncio.gather(*self._pumps, return_exceptions=True)
        self._descriptor = None
        self.socket.close()
        self._own_end.close()
        with contextlib.suppress(OSError, AssertionError):
            await self._stream.close()

    def close(self) -> None:
        """In a forked child. The fd number stays in use, since aiohttp's socket refers to it."""
        if self._descriptor is not None:
            null = os.open(os.devnull, os.O_RDONLY)
            os.dup2(null, self._descriptor, inheritable=False)
            os.close(null)

    async def _read(self) -> tuple[int, bytes] | None:
        try:
            if message := await self._stream.read_out():
                return message
        except Exception as error:  # any of aiohttp's, for a connection that broke
            event_loop.log.debug("a container's stream broke: %r", error)
        self._descriptor = None
        return None

    async def _pump_stdin(self) -> None:
        loop = asyncio.get_running_loop()
        while data := await loop.sock_recv(self._own_end, framing.CHUNK):
            await self._stream.write_in(data)

    async def _pump_stdout(self, on_end: Callable[[], Awaitable[object]]) -> None:
        loop = asyncio.get_running_loop()
        while message := await self._read():
            if message[0] == _STDOUT:
                await loop.sock_sendall(self._own_end, message[1])
        try:
            await on_end()
        finally:
            self._own_end.shutdown(socket.SHUT_WR)
