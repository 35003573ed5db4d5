"""Outbound connections: check the rules, resolve once, report, and connect to what was checked."""

import asyncio
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, NamedTuple

import h11

from hutch._egress import upstream
from hutch._egress.refusals import Denied, Unreachable
from hutch._egress.rules import Rules, is_loopback
from hutch._egress.streams import Stream, TlsStream, is_reserved_fd
from hutch._egress.trust import TrustStore
from hutch._egress.upstream import Upstream
from hutch._model.hosts import Address, Target, as_address

_CONNECT_TIMEOUT = 30
_PER_ADDRESS_TIMEOUT = 5
_LOOPBACK = (ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1"))


class SandboxServices(NamedTuple):
    """What the proxy needs of its sandbox."""

    emit: Callable[..., Awaitable[None]]
    """Takes an event's class name and its fields."""
    in_thread: Callable[..., Awaitable[Any]]
    connect_inside: Callable[[int], AbstractAsyncContextManager[socket.socket]]


class ServerConnection(NamedTuple):
    stream: Stream
    forwarder: Upstream | None = None
    """The proxy at the other end, if it expects requests with whole URLs."""


class _Route(NamedTuple):
    addresses: list[Address]
    via: Upstream | None


class Connector:
    def __init__(self, rules: Rules, trust: TrustStore, services: SandboxServices) -> None:
        self.rules = rules
        self._trust = trust
        self._upstreams = upstream.find_upstreams()
        self._services = services
        self._reporting = asyncio.Lock()

    async def open(
        self, target: Target, stack: AsyncExitStack, *, http: bool = False
    ) -> ServerConnection:
        """It lasts as long as `stack`. With `http`, it is for requests in plain text."""
        if self.is_sandbox_loopback(target):
            with suppress(OSError):
                inside = await stack.enter_async_context(self._services.connect_inside(target.port))
                return ServerConnection(Stream(stack.enter_context(inside)))
        self.rules.check(target)
        scheme = "http" if http or target.port == 80 else "https"
        route = await self._services.in_thread(self._route, target, scheme)
        await self.report_allowed(target)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                return await self._connect_route(route, target, stack, http=http)
        except (OSError, h11.ProtocolError) as error:
            where = "the upstream proxy failed: " if route.via else ""
            raise Unreachable(target, where + _explain(error)) from None

    async def secure(self, stream: Stream, target: Target) -> Stream:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                return await self._start_tls(stream, target.host)
        except OSError as error:
            raise Unreachable(target, _explain(error)) from None

    def is_sandbox_loopback(self, target: Target) -> bool:
        """If the host's loopback is allowed, requests for the sandbox's also reach the proxy."""
        is_local = self.rules.names_loopback and is_loopback(target.host)
        return is_local and not self.rules.allows(target)

    async def report_allowed(self, target: Target, secrets: tuple[str, ...] = ()) -> None:
        await self._report("NetworkAllowed", target, secrets=secrets)

    async def report_denied(self, denied: Denied) -> None:
        await self._report("NetworkDenied", denied.target, reason=denied.reason)

    async def _report(self, kind: str, target: Target, **details: object) -> None:
        async with self._reporting:  # or the code could have a slow hook run on many threads
            await self._services.emit(kind, host=target.host, port=target.port, **details)

    def _route(self, target: Target, scheme: str) -> _Route:
        found = _resolve(target.host)
        own = list(filter(is_own, found)) if self.rules.allows_any_public else []
        addresses = self.rules.usable(target, found, own)
        via = self._upstreams.get(scheme)
        # A proxy on another machine would connect to its own loopback, not this host's.
        if via and is_loopback(target.host) and not is_loopback(via.at.host):
            via = None
        return _Route(addresses, None if via is None or upstream.is_exempt(target) else via)

    async def _connect_route(
        self, route: _Route, target: Target, stack: AsyncExitStack, *, http: bool
    ) -> ServerConnection:
        addresses, via = route
        # The upstream proxy may resolve a name that the caller listed, but not one of the code's.
        by_name = via and not self.rules.allows_any_public
        if not addresses and not by_name:
            raise Unreachable(target, "its name does not resolve")
        if via is None:
            return ServerConnection(await _connect(addresses, target.port, stack))
        found = await self._services.in_thread(_resolve, via.at.host)
        stream = await _connect(found, via.at.port, stack)
        if via.scheme == "https":
            stream = await self._start_tls(stream, via.at.host)
        if http and by_name and via.speaks_http:  # many refuse CONNECT to port 80
            return ServerConnection(stream, via)
        checked = target if by_name else Target(str(addresses[0]), target.port)
        await via.tunnel(stream, checked, target)
        return ServerConnection(stream)

    async def _start_tls(self, stream: Stream, name: str) -> Stream:
        context = await self._services.in_thread(self._trust.verifier)
        return await TlsStream(stream, context, name).handshake()


def is_own(address: Address) -> bool:
    """Connecting a datagram socket sends nothing. It only picks a route, and so a source."""
    with suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return as_address(probe.getsockname()[0]) == address
    return False


def _resolve(host: str) -> list[Address]:
    if address := as_address(host):
        return [address]
    if host == "localhost":
        return list(_LOOPBACK)
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(filter(None, (as_address(str(each[4][0])) for each in answers))))


async def _connect(addresses: list[Address], port: int, stack: AsyncExitStack) -> Stream:
    failures: list[OSError] = []
    for address in addresses:
        timeout = None if address == addresses[-1] else _PER_ADDRESS_TIMEOUT
        try:
            async with AsyncExitStack() as attempt, asyncio.timeout(timeout):
                sock = attempt.enter_context(socket.socket(_family(address)))
                if is_reserved_fd(sock):
                    raise OSError(errno.EMFILE, "out of descriptors")
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                await asyncio.get_running_loop().sock_connect(sock, (str(address), port))
                stack.push_async_exit(attempt.pop_all())
                return Stream(sock)
        except OSError as error:
            failures.append(error)
    raise failures[0] if failures else socket.gaierror()


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def _explain(error: Exception) -> str:
    """Not the error's own text, which can hold the host's addresses or what a server sent."""
    match error:
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message})"
        case ssl.SSLError():
            return "the TLS handshake failed"
        case socket.gaierror():
            return "its name does not resolve"
        case TimeoutError():
            return "it did not answer in time"
        case OSError(errno=int(number)):
            return os.strerror(number)
    return "it broke off"
