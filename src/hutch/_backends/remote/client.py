"""A client's end of the link: connecting, sending requests, and timeouts."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable
from contextlib import suppress
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from hutch._backends.remote import messages, serialization
from hutch._backends.remote.link import (
    LARGEST_FRAME,
    LARGEST_MESSAGE,
    PATH,
    VERSION,
    Link,
    has_too_many_values,
)
from hutch._client.channel import ClientExchange
from hutch._client.replies import checked
from hutch._model.errors import BackendError, BackendUnavailableError, PolicyError
from hutch._model.policy import ISOLATION_RANK
from hutch._runtime import event_loop
from hutch._runtime.process_state import PerProcess, closed_on_fork
from hutch._wire import framing
from hutch._wire.replies import Unchecked

REPLY_TIMEOUT = 300.0  # how long an operation may wait with no frame from the server

_TIME_TO_CONNECT = 20.0
_TIME_IN_QUEUE = 3600.0
_CANCEL_TIMEOUT = 10.0
_PING_TIMEOUT = 120.0
_MOST_WORKERS = 4096
_STATUS_HINTS = {
    401: "it wants another token; give Remote(url, token=...)",
    403: "it has no token, so it answers only to its own user, at localhost; start your own",
    404: "it is not `hutch serve`; check the URL",
    503: "it is stopping; try again once it is back",
}

_links = PerProcess(dict[tuple[str, str | None], "asyncio.Task[ClientLink]"])


class ClientLink(Link):
    def __init__(self, url: str, websocket: ClientConnection) -> None:
        super().__init__(websocket.send)
        self.url = url
        self.isolation = "none"
        self.workers = 1
        self.unsupported: dict[bytes, dict[str, str]] = {}
        """By request. A server's answers hold for as long as it runs."""
        self._websocket = websocket
        self._why = ""
        self._last_number = 0
        for work in (self._read_all(), self.write_all()):
            pumping = event_loop.background(self._while_connected(work))
            pumping.add_done_callback(lambda _: self._end("closed the connection"))

    def open(self, request: messages.Request, sandbox: int | None = None) -> "RemoteExchange":
        if self.ended:
            raise self.fresh_error()
        payload = framing.encode(request if sandbox is None else {**request, "sandbox": sandbox})
        if len(payload) > LARGEST_FRAME:
            raise PolicyError("the request is larger than 16 MiB; pass its data through files")
        if has_too_many_values(payload):
            raise PolicyError("the request has too many values; pass its data through files")
        self._last_number = self._last_number % 0xFFFFFFFF + 1
        exchange = self.exchanges[self._last_number] = RemoteExchange(self, self._last_number)
        self.put(framing.REQUEST, exchange.number, payload, urgent=True)
        return exchange

    async def hello(self) -> None:
        with self.open({"op": "hello", "version": VERSION}) as exchange:
            hello = checked(messages.Greeting, await exchange.reply())
            if hello["isolation"] not in ISOLATION_RANK:
                raise framing.ProtocolError("a bad isolation")
            self.isolation = hello["isolation"]
            self.workers = min(max(hello["workers"], 1), _MOST_WORKERS)

    def fresh_error(self) -> BackendError:
        return BackendError(f"the server at {self.url} {self._why}; start a new sandbox")

    def lose(self, reason: str) -> None:
        self._end(f"broke the protocol ({reason.removeprefix('its guest ')})")

    async def dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if (exchange := self.exchanges.get(number)) is None:
            raise framing.ProtocolError("a frame for an unknown exchange")
        if kind in (framing.REPLY, framing.FAILURE):
            outcome = kind == framing.REPLY, framing.decode(payload)
            self.exchanges.pop(number).conclude(outcome)
        else:
            exchange.deliver(kind, payload)

    async def _while_connected(self, work: Awaitable[None]) -> None:
        with suppress(WebSocketException):
            await work

    async def _read_all(self) -> None:
        while not self.ended:
            await self.feed(await self._websocket.recv(decode=False))

    def _end(self, why: str) -> None:
        if not self.ended:
            self._why = why
            self.end()
            self._websocket.transport.abort()


class RemoteExchange(ClientExchange):
    """A slow server fails only the operation that waits for it, unless it takes no more data."""

    transport: ClientLink
    _read_failure = staticmethod(serialization.read_error)
    _UNEXPECTED_DATA = "data that was not asked for"

    async def send(self, kind: int, data: bytes, *, untimed: bool = False) -> None:
        for start in range(0, len(data), framing.CHUNK):
            try:
                async with asyncio.timeout(None if untimed else REPLY_TIMEOUT):
                    await super().send(kind, data[start : start + framing.CHUNK], untimed=True)
            except TimeoutError:
                raise framing.ProtocolError("it takes no more data") from None

    async def receive(
        self, *, untimed: bool = False, timeout: float = REPLY_TIMEOUT
    ) -> tuple[int, bytes] | None:
        try:
            async with asyncio.timeout(None if untimed else timeout):
                return await super().receive(untimed=True)
        except TimeoutError:
            raise BackendError(
                f"the server at {self.transport.url} gave no answer in {timeout:g} s; see its log"
            ) from None

    async def wait_accepted(self) -> Unchecked:
        """Wait for a long-lived exchange's first frame, which confirms that it has started."""
        frame = await self.receive(timeout=_TIME_IN_QUEUE)
        if frame is None:
            self.result()  # raises the failure
        if frame is None or frame[0] != framing.ENTRY:
            raise framing.ProtocolError("an unexpected frame")
        return framing.decode(frame[1])

    async def abandon_and_wait(self) -> None:
        """Wait for the server to stop what it has started for this exchange."""
        self.abandon()
        await event_loop.within(_CANCEL_TIMEOUT, self.outcome)


async def link_to(url: str, token: str | None) -> ClientLink:
    """This process's link to the server, made anew if the last one has ended."""
    key = url, token
    task = _links.value.get(key)
    if task is None or (task.done() and (task.exception() or task.result().ended)):
        task = _links.value[key] = event_loop.background(_dial(url, token))
    await event_loop.within(None, task)
    return task.result()


async def _dial(url: str, token: str | None) -> ClientLink:
    link = None
    try:
        async with asyncio.timeout(_TIME_TO_CONNECT):
            link = ClientLink(url, await _handshake(url, token))
            await link.hello()
            return link
    except InvalidStatus as error:
        status = error.response.status_code
        why = _STATUS_HINTS.get(status, f"it answered with status {status}; check the URL")
    except TimeoutError:
        why = "it does not answer; check the URL"
    except (OSError, ValueError, WebSocketException) as error:
        cause = serialization.printable(str(error))
        why = f"{cause}; check the URL, and that `hutch serve` is running"
    except BackendError as error:
        why = f"it {link._why}; check the URL" if link and link.ended else str(error)
    if link:
        link.lose("no greeting")
    raise BackendUnavailableError(f"cannot use the server at {url}: {why}")


async def _handshake(url: str, token: str | None) -> ClientConnection:
    parts = urlsplit(url)
    is_secure = parts.scheme == "https"
    address = parts.hostname, parts.port or (443 if is_secure else 80)
    # Left to asyncio, the certificates would be read on the loop.
    tls = await event_loop.in_thread(ssl.create_default_context) if is_secure else None
    # With a socket of its own, the library follows no redirect and consults no proxy.
    sock = await event_loop.in_thread(socket.create_connection, address, _TIME_TO_CONNECT)
    return await connect(
        f"ws{url.removeprefix('http')}{PATH}",
        sock=closed_on_fork(sock),
        ssl=tls,
        additional_headers={"Authorization": f"Bearer {token}"} if token else None,
        compression=None,
        max_size=LARGEST_MESSAGE,
        open_timeout=None,
        ping_timeout=_PING_TIMEOUT,
    )
