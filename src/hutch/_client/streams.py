"""Connections on a guest's loopback, as host sockets."""

from __future__ import annotations

import asyncio
import os
import socket
import stat
import struct
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple

from hutch._client import replies
from hutch._client.channel import Channel, ClientExchange
from hutch._client.passed_files import FdReceiver
from hutch._client.relay import Relay, relayed_socket
from hutch._model.backend import Serve
from hutch._runtime import event_loop
from hutch._runtime.process_state import closed_on_fork
from hutch._wire import framing
from hutch._wire.replies import PortOpen
from hutch._wire.sandbox_layout import NETWORK_NAMESPACE

if TYPE_CHECKING:
    from hutch._wire.requests import Accept, Connect, Listen

MOST_AT_ONCE = 256

_MAX_OVERRUN = 2 * framing.CHUNK  # a stream's last frames may begin just inside the window
_ACCEPT_RETRY_DELAY = 0.1  # out of descriptors, most likely
_NO_LINGER = struct.pack("ii", 0, 0)


class GuestListener(NamedTuple):
    port: int
    task: asyncio.Task[None]

    def close(self) -> None:
        self.task.cancel()


class Streams:
    """One sandbox's open connections and listeners."""

    def __init__(self, channel: Channel, *, local: bool) -> None:
        self._channel = channel
        self._local = local
        self._host_netns = _host_netns() if local else None
        self._connect_slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()

    def connect(self, port: int) -> AbstractAsyncContextManager[socket.socket]:
        request: Connect = {"op": "connect", "port": port, "host_netns": self._host_netns}
        return relayed_socket(self._connect_slots, lambda: self._relay(request))

    async def listen(self, serve: Serve) -> GuestListener:
        with ExitStack() as held, FdReceiver(possible=self._local) as fd_socket:
            request: Listen = {
                "op": "listen",
                "fds": len(fd_socket.for_guest),
                "host_netns": self._host_netns,
            }
            exchange = held.enter_context(self._channel.open(request, fd_socket.for_guest))
            held.callback(exchange.abandon)
            port = await self._wait_for_port(exchange, untimed=False)
            listener = None
            if self._local:
                listener = held.enter_context(
                    _listening_socket(await fd_socket.receive_fd(stat.S_ISSOCK))
                )
                held.callback(_stop_listening, listener)
            release = held.pop_all()
        task = self._track(event_loop.background(self._accept_all(exchange, listener, serve)))
        task.add_done_callback(lambda _: release.close())
        return GuestListener(port, task)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._channel.error:  # it ended while this was being opened
            task.cancel()
        return task

    async def _wait_for_port(self, exchange: ClientExchange, *, untimed: bool) -> int:
        frame = await exchange.receive(untimed=untimed)
        if frame is None:
            exchange.result()  # raises the failure
        if frame is None or frame[0] != framing.ENTRY:
            raise framing.ProtocolError("its guest did not open the port")
        if not 0 < (port := replies.checked(PortOpen, framing.decode(frame[1]))["port"]) < 2**16:
            raise framing.ProtocolError("its guest sent a bad port")
        return port

    async def _relay(self, request: Accept | Connect) -> Relay:
        with self._channel.open(request) as exchange:
            exchange.max_overrun = _MAX_OVERRUN
            await self._wait_for_port(
                exchange, untimed=True
            )  # the code decides how long this takes
            relay = Relay(exchange)
        self._track(relay.task)
        return relay

    async def _accept_all(
        self, listening: ClientExchange, listener: socket.socket | None, serve: Serve
    ) -> None:
        slots = asyncio.Semaphore(MOST_AT_ONCE)
        handlers: set[asyncio.Task[object]] = set()
        try:
            while await slots.acquire():
                try:
                    if listener:
                        work = serve(await _accept(listener))
                    else:
                        relay = await self._relay({"op": "accept", "listener": listening.number})
                        work = _serve_relayed(serve, relay)
                except OSError:
                    slots.release()
                    await asyncio.sleep(_ACCEPT_RETRY_DELAY)
                    continue
                handlers.add(handler := event_loop.background(work))
                handler.add_done_callback(handlers.discard)
                handler.add_done_callback(lambda _: slots.release())
        finally:
            for handler in handlers:
                handler.cancel()


def _host_netns() -> str:
    """A local guest must be in another network namespace, or it has the host's loopback."""
    try:
        return os.readlink(NETWORK_NAMESPACE)
    except OSError:
        raise replies.no_loopback() from None


async def _serve_relayed(serve: Serve, relay: Relay) -> object:
    """It holds its slot among the `MOST_AT_ONCE` until the guest has delivered everything."""
    serving = event_loop.background(serve(relay.socket))
    try:
        await event_loop.within(None, serving)
        relay.stop_reading()
        return await event_loop.within(None, relay.task)
    finally:
        serving.cancel()
        relay.task.cancel()


def _listening_socket(fd: int | None) -> socket.socket:
    if fd is None:
        raise framing.ProtocolError("its guest did not pass the listening socket")
    sock = closed_on_fork(socket.socket(fileno=fd))
    is_tcp = (sock.family, sock.type) == (socket.AF_INET, socket.SOCK_STREAM)
    if not is_tcp or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        sock.close()
        raise framing.ProtocolError("its guest passed something other than a listening socket")
    sock.setblocking(False)
    return sock


async def _accept(listener: socket.socket) -> socket.socket:
    """The guest shares `listener`, and so can make it block. Accepted sockets are not shared."""
    await event_loop.readable(listener.fileno(), None)
    sock = closed_on_fork((await event_loop.in_thread(listener.accept))[0])
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)  # or closing could block
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _stop_listening(listener: socket.socket) -> None:
    with suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # which also wakes a thread that waits on it
