"""`box.expose`: a port on the host's loopback that leads to a server in the sandbox."""

import asyncio
import socket
from contextlib import suppress

from hutch._egress.streams import Stream, splice
from hutch._model.backend import Connection
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.limits import Unlimited
from hutch._model.policy import limits_of
from hutch._os import socket_owner
from hutch._runtime import event_loop
from hutch._runtime.process_state import closed_on_fork
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.options import Setup, optional_duration

_LOOPBACK = "127.0.0.1"
_MAX_CONNECTIONS = 256
_BACKLOG = 1024
_FIRST_PAUSE = 0.005
_MAX_PAUSE = 0.1


async def expose(
    core: Core, port: int, *, timeout: float | Unlimited | None = None, private: bool = True
) -> str:
    """Wait until the code listens on `port`, and return a URL that leads there, until `close()`.

    Args:
        timeout: Seconds until `TimeoutError`; the policy's `timeout` unless given.
        private: Only this user's processes may connect. That takes Linux.
    """
    if not isinstance(port, int) or isinstance(port, bool) or not 0 < port < 2**16:
        raise PolicyError(f"port {quote(port)} must be a whole number from 1 to 65535")
    if not isinstance(private, bool):
        raise PolicyError(f"private={quote(private)} must be True or False")
    limit = limits_of(core.policy).timeout
    max_wait = limit if timeout is None else optional_duration(timeout, "timeout")
    refuse_shared_loopback(core)
    async with core.use(writes=False) as connection:
        await _wait_for_server(connection, port, max_wait)
        await core.start()  # which raises if it has closed meanwhile, or the port would leak
        exposed = core.state(_forwarders)
        if (forwarder := exposed.get((port, private))) is None:
            forwarder = exposed[port, private] = PortForwarder(core, port, private=private)
            core.attached.push_async_callback(forwarder.close)
        forwarder.users += 1
    return forwarder.url


async def undo_expose(core: Core, url: str) -> None:
    """The port stays open only if another call has returned the same URL."""
    exposed = core.state(_forwarders)
    key, forwarder = next(each for each in exposed.items() if each[1].url == url)
    forwarder.users -= 1
    if not forwarder.users:
        del exposed[key]
        await forwarder.close()


def refuse_shared_loopback(core: Core) -> None:
    if core.policy.network == "host":
        raise PolicyError(
            "with network='host' the code's ports are the host's own, and open to every user; "
            "connect to 127.0.0.1 directly, or leave network= out"
        )


def _forwarders(_: Setup) -> dict[tuple[int, bool], "PortForwarder"]:
    """By port and `private`."""
    return {}


async def _wait_for_server(connection: Connection, port: int, max_wait: float | None) -> None:
    pause = _FIRST_PAUSE
    try:
        async with asyncio.timeout(max_wait):
            while not await _is_listening(connection, port):
                await asyncio.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE)
    except TimeoutError:
        raise TimeoutError(
            f"nothing in the sandbox listened on port {port} within {max_wait:g} s; "
            "read the server's output, or raise timeout="
        ) from None


async def _is_listening(connection: Connection, port: int) -> bool:
    try:
        async with connection.connect(port) as sock:
            sock.close()
    except OSError:
        return False
    return True


class PortForwarder:
    def __init__(self, core: Core, port: int, *, private: bool) -> None:
        self.users = 0
        self._core = core
        self._port = port
        self._private = private
        if private and not socket_owner.can_tell_users_apart(_LOOPBACK):
            raise PolicyError(
                "this system does not say which user a connection comes from, so others could "
                "reach the port; pass private=False to accept that"
            )
        self._listener = closed_on_fork(socket.create_server((_LOOPBACK, 0), backlog=_BACKLOG))
        self._listener.setblocking(False)
        self.url = f"http://{_LOOPBACK}:{self._listener.getsockname()[1]}"
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._tasks = {event_loop.background(self._accept_loop())}

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._listener.close()

    async def _accept_loop(self) -> None:
        while await self._slots.acquire():
            await event_loop.readable(self._listener.fileno(), None)
            try:
                client = self._accept()
            except OSError:  # out of descriptors, most likely
                client = None
                await asyncio.sleep(_MAX_PAUSE)
            if client:
                self._start_forwarding(client)
            else:
                self._slots.release()

    def _accept(self) -> socket.socket | None:
        client, peer = self._listener.accept()
        with suppress(OSError):
            if not self._private or socket_owner.is_own_user(peer, client.getsockname()):
                client.setblocking(False)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return closed_on_fork(client)
        client.close()
        return None

    def _start_forwarding(self, client: socket.socket) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            client.close()
            self._tasks.discard(task)
            self._slots.release()

        self._tasks.add(task := event_loop.background(self._forward(client)))
        task.add_done_callback(finish)

    async def _forward(self, client: socket.socket) -> None:
        with suppress(OSError):  # the client sees its connection close
            async with (
                self._core.use(writes=False) as connection,
                connection.connect(self._port) as server,
            ):
                with server:
                    await splice(Stream(client), Stream(server))
