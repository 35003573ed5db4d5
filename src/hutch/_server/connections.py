"""uvicorn, with a bound on its connections and a deadline for each request's head.

It has neither: `limit_concurrency` refuses everyone once silent connections fill it, and asyncio
accepts until descriptors run out.
"""

import asyncio
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from hutch._runtime import event_loop, tenancy
from hutch._server import pacing
from hutch._server.log import bounded_log
from hutch._server.traffic import STALL, TICK, Traffic, Transfer

MAX_CONNECTIONS = 4096

_FIRST_HEADERS_TIMEOUT = 20.0
_KEEP_ALIVE = 75  # above a load balancer's usual 60 s
_LINK_STALL = 15.0  # dropping a link ends all of its client's sandboxes
_SHUTDOWN_TIMEOUT = 1
_BODIES_HELD = 16  # of the largest size; more, if they are smaller
_CONNECTIONS_ON_WINDOWS = 256  # half of what its `select` takes


class Server(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        *,
        max_body: int,
        max_connections: int = MAX_CONNECTIONS,
        **options: Any,
    ) -> None:
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=H11Protocol,  # httptools would hold a header of any size
            log_config=None,
            access_log=False,  # a URL may hold the token
            log_level="error",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
            **options,
        )
        super().__init__(config)
        tenancy.serve_others()
        self._app = app
        self._listener = listener
        self._traffic = Traffic(_BODIES_HELD * max_body)
        self._open: set[_Connection] = set()
        self._most = min(max_connections, _descriptor_budget())

    async def listen(self) -> None:
        """Until `should_exit`."""
        with bounded_log():
            await self.serve(sockets=[])

    async def main_loop(self) -> None:
        with self._listener:
            async with asyncio.TaskGroup() as group:
                tasks = [*map(group.create_task, (self._accept_all(), self._traffic.supervise()))]
                await super().main_loop()
                for task in tasks:
                    task.cancel()

    async def drop_stalled_requests(self) -> None:
        """Until cancelled. Idle connections stay, since they hold nothing up."""
        while True:
            _drop_stalled(self._traffic.waiting - self._idle)
            await asyncio.sleep(TICK)

    @property
    def _idle(self) -> set[Transfer]:
        return {each.idle_wait for each in self._open} & self._traffic.waiting

    @property
    def _is_full(self) -> bool:
        return len(self._open) >= self._most

    async def _accept_all(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        while True:
            if self._is_full:
                await self._make_room(f"it has {self._most} connections, which is its most")
                continue
            try:
                accepted, _ = await loop.sock_accept(self._listener)
            except ConnectionError:  # it disconnected while in the backlog
                continue
            except OSError as error:
                await self._make_room(error.strerror)
                continue
            self._open.add(connection := _Connection(accepted, self._traffic, self._open.discard))
            protocol = partial(
                H11Protocol,
                config=self.config,
                server_state=self.server_state,
                app_state={**self.lifespan.state, "connection": connection},
            )
            event_loop.background(loop.connect_accepted_socket(protocol, connection))

    async def _make_room(self, reason: str | None) -> None:
        """Drop idle connections or stalled requests, whichever are more numerous."""
        event_loop.log.warning("new clients wait for the server: %s", reason)
        idle = self._idle
        _drop_stalled(max(idle, self._traffic.waiting - idle, key=len))
        await asyncio.sleep(TICK)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        connection: _Connection = scope["state"]["connection"]
        is_http = scope["type"] == "http"

        async def send_closing_if_full(message: Message) -> None:
            """Otherwise busy keep-alive clients would hold their connections forever."""
            if self._is_full and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        stall = STALL if is_http else _LINK_STALL
        with connection.request(stall) as transfer, tenancy.acting_for(connection.tenant):
            scope["state"]["transfer"] = transfer
            await self._app(
                scope,
                pacing.pace_body(transfer, receive) if is_http else receive,
                pacing.pace_reply(transfer, send_closing_if_full, connection.disconnect),
            )


class _Connection(socket.socket):
    """A socket subclass: only the socket sees the close, whichever protocol has taken over."""

    def __init__(
        self, accepted: socket.socket, traffic: Traffic, on_close: Callable[["_Connection"], object]
    ) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.tenant = object()
        self._traffic = traffic
        self._on_close = on_close
        self._requests = 0  # a pipelined one can begin before the last has returned
        self._await_head(_FIRST_HEADERS_TIMEOUT)

    @contextmanager
    def request(self, stall: float) -> Iterator[Transfer]:
        self.idle_wait.close()
        self._requests += 1
        transfer = Transfer(self._traffic, stall)
        try:
            yield transfer
        finally:
            transfer.close()
            self._requests -= 1
            if not self._requests and self.fileno() >= 0:
                self._await_head(_KEEP_ALIVE)

    def disconnect(self) -> None:
        """Its transport then reads EOF, and closes it."""
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        self.idle_wait.close()
        self._on_close(self)

    def _await_head(self, timeout: float) -> None:
        self.idle_wait: Transfer = Transfer(self._traffic)
        self.idle_wait.start_waiting(self.disconnect, timeout)


def _drop_stalled(transfers: set[Transfer]) -> None:
    for transfer in transfers:
        if transfer.is_stalled:
            transfer.abort()


def _descriptor_budget() -> int:
    """Half of them, since sandboxes need the rest."""
    if sys.platform == "win32":
        return _CONNECTIONS_ON_WINDOWS
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if most == resource.RLIM_INFINITY else most // 2
