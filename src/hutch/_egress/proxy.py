"""Serving one connection from the code: HTTP, CONNECT or SOCKS5, all on one port."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import h11

from hutch._egress import messages, socks, tls_hello
from hutch._egress.connector import Connector, ServerConnection
from hutch._egress.forward import Forwarder
from hutch._egress.http_peer import Peer
from hutch._egress.messages import Origin
from hutch._egress.refusals import Denied, Refusal
from hutch._egress.streams import Stream, TlsStream, is_reserved_fd, race, splice
from hutch._egress.vault import Vault
from hutch._model.hosts import WEB_PORTS, Target, as_address, normal_host

REQUEST_HEAD_TIMEOUT = 60
"""For a request's head or a handshake. An established connection has no idle timeout."""

_OUT_OF_FDS_REPLY = b"HTTP/1.1 503 hutch is short of descriptors; raise its `ulimit -n`\r\n\r\n"


class Proxy:
    """`tls_context_for` gives the TLS context for impersonating a host that has a secret."""

    def __init__(
        self,
        connector: Connector,
        vault: Vault,
        tls_context_for: Callable[[str], Awaitable[ssl.SSLContext]],
    ) -> None:
        self._connector = connector
        self._vault = vault
        self._tls_context_for = tls_context_for

    async def serve(self, sock: socket.socket) -> None:
        client = Stream(sock)
        with sock, suppress(OSError, h11.ProtocolError):
            if is_reserved_fd(sock):
                await client.write(_OUT_OF_FDS_REPLY)
                return
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(REQUEST_HEAD_TIMEOUT):
                    is_socks = (await client.peek()).startswith(socks.VERSION)
                await (self._serve_socks if is_socks else self._serve_http)(client, stack)
            await client.linger()

    async def _serve_socks(self, client: Stream, stack: AsyncExitStack) -> None:
        async with asyncio.timeout(REQUEST_HEAD_TIMEOUT):
            target = await socks.read_request(client)
        if target is None:
            return
        try:
            link = await self._connector.open(target, stack)
        except Refusal as refusal:
            await self._report(refusal)
            await socks.send_reply(client, refusal)
        else:
            await socks.send_reply(client, None)
            await self._tunnel(client, target, link, stack)

    async def _serve_http(
        self,
        stream: Stream,
        stack: AsyncExitStack,
        tunnel: tuple[Origin, ServerConnection] | None = None,
    ) -> None:
        client = Peer(stream, h11.SERVER)
        forwarder = Forwarder(client, self._connector, self._vault, stack)
        if tunnel:
            forwarder.bind_to_tunnel(*tunnel)
        request = None
        try:
            while request := await _next_request(client):
                if request.method == b"CONNECT" and not tunnel:
                    await self._connect(client, request, stack)
                    break
                await forwarder.forward(request)
                if not client.next_cycle():
                    break
                request = None
        except Refusal as refusal:
            await self._report(refusal)
            head, body = messages.refusal_reply(refusal)
            await client.send(head)
            if not request or request.method != b"HEAD":
                await client.send(h11.Data(data=body))
        await stream.finish()

    async def _connect(self, client: Peer, request: h11.Request, stack: AsyncExitStack) -> None:
        target = messages.connect_target(request)
        link = await self._connector.open(target, stack)
        await client.stream.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await self._tunnel(client.detach(), target, link, stack)

    async def _tunnel(
        self, client: Stream, target: Target, link: ServerConnection, stack: AsyncExitStack
    ) -> None:
        """Many sites share an address, so the name that the client gives there must match too."""
        server = link.stream
        if self._connector.is_sandbox_loopback(target):
            await splice(client, server)
        elif await race(client.peek(), server.peek()):
            # The server sent data first, as in SSH or SMTP, so it is not waiting for TLS.
            if await server.peek() and target.port not in WEB_PORTS:
                await splice(client, server)
        elif target.port == 443 or tls_hello.looks_like_tls(await client.peek()):
            await self._tls_tunnel(client, target, link, stack)
        elif target.port == 80:
            await self._serve_http(client, stack, (Origin(target, tls=False), link))
        else:
            await splice(client, server)

    async def _tls_tunnel(
        self, client: Stream, target: Target, link: ServerConnection, stack: AsyncExitStack
    ) -> None:
        try:
            await _check_server_name(client, target)
        except Denied as denied:
            await self._report(denied)
            await client.write(tls_hello.ACCESS_DENIED)
            return
        if not self._vault.has_any_for(target):
            await splice(client, link.stream)
            return
        ours = TlsStream(client, await self._tls_context_for(target.host), None)
        async with asyncio.timeout(REQUEST_HEAD_TIMEOUT):
            await ours.handshake()
        await self._serve_http(ours, stack, (Origin(target, tls=True), link))

    async def _report(self, refusal: Refusal) -> None:
        if isinstance(refusal, Denied):
            await self._connector.report_denied(refusal)


async def _next_request(client: Peer) -> h11.Request | None:
    try:
        async with asyncio.timeout(REQUEST_HEAD_TIMEOUT):
            event = await client.receive()
    except h11.RemoteProtocolError as error:
        raise Refusal(error.error_status_hint, "hutch's proxy cannot read this request") from None
    return event if isinstance(event, h11.Request) else None


async def _check_server_name(client: Stream, target: Target) -> None:
    try:
        async with asyncio.timeout(REQUEST_HEAD_TIMEOUT):
            name = await tls_hello.peek_server_name(client)
    except ValueError:
        raise Denied(target, "what was sent is not the start of a TLS handshake") from None
    if name is None and not as_address(target.host):
        raise Denied(target, "the TLS handshake names no server")
    if name is not None and (host := normal_host(name)) != target.host:
        raise Denied(target, f"the TLS handshake names {host or 'no valid host'} instead")
