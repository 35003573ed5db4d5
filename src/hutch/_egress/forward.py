"""Forwarding one client's HTTP requests to their servers, and the replies back."""

import asyncio
import zlib
from contextlib import AsyncExitStack, suppress

import h11

from hutch._egress import messages
from hutch._egress.connector import Connector, ServerConnection
from hutch._egress.http_peer import Peer, values, without
from hutch._egress.messages import Origin, Reply
from hutch._egress.refusals import Refusal, Unreachable
from hutch._egress.scrub import ENCODINGS, Inflater, Scrubber
from hutch._egress.streams import race, splice
from hutch._egress.vault import Vault

HALF_CLOSE_IDLE_TIMEOUT = 10


class _Server(Peer):
    def __init__(self, origin: Origin, link: ServerConnection) -> None:
        super().__init__(link.stream, h11.CLIENT)
        self.origin = origin
        self.forwarder = link.forwarder
        self.is_reused = False


class Forwarder:
    """Keeps at most one connection to a server, which lasts no longer than `stack`."""

    def __init__(
        self, client: Peer, connector: Connector, vault: Vault, stack: AsyncExitStack
    ) -> None:
        self._client = client
        self._connector = connector
        self._vault = vault
        self._stack = stack
        self._server: _Server | None = None
        self._tunnel: Origin | None = None
        self._unused: ServerConnection | None = None

    def bind_to_tunnel(self, origin: Origin, link: ServerConnection) -> None:
        """The client is in a tunnel, and `link` was opened for that."""
        self._tunnel, self._unused = origin, link

    async def forward(self, request: h11.Request) -> None:
        origin, path = messages.locate(request, self._tunnel)
        server = await self._server_for(origin)
        via, is_outside = server.forwarder, self._connector.rules.allows(origin.target)
        redactions = self._vault.redactions_for(origin.target) if is_outside else {}
        redactions = redactions | via.redactions if via else redactions
        headers = messages.onward_headers(request, origin, scrubbed=bool(redactions))
        if via:
            path, headers = b"http://" + origin.authority + path, headers + via.headers
        elif redactions and origin.tls:
            headers, names, originals = self._vault.fill(request.method, headers, origin.target)
            redactions = redactions | originals
            if names:
                await self._connector.report_allowed(origin.target, names)
        onward = h11.Request(method=request.method, target=path, headers=headers)
        scrubber = Scrubber(redactions) if redactions else None
        await race(self._send(onward, server), self._relay_reply(request, server, scrubber))
        if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
            await splice(self._client.detach(), server.detach())

    async def _server_for(self, origin: Origin) -> _Server:
        server = self._server
        if server and server.origin == origin and server.next_cycle() and server.stream.is_idle():
            server.is_reused = True
            return server
        link, self._unused = self._unused, None
        if link is None or not link.stream.is_idle():
            await self._stack.aclose()
            link = await self._connector.open(origin.target, self._stack, http=not origin.tls)
        if origin.tls:
            link = ServerConnection(await self._connector.secure(link.stream, origin.target))
        self._server = _Server(origin, link)
        return self._server

    async def _send(self, request: h11.Request, server: _Server) -> None:
        """Returns only if the client goes away, which a silent server would otherwise hide."""
        event: h11.Event = request
        while True:
            with suppress(OSError, h11.LocalProtocolError):  # it may have answered early
                await server.send(event)
            if isinstance(event, h11.EndOfMessage):
                break
            event = await self._client.receive()
            event = event if isinstance(event, h11.Data) else h11.EndOfMessage()  # no trailers
        if await self._client.stream.peek():
            await asyncio.Event().wait()
        seen = None
        while seen != server.events:  # it may only have closed its half, as `nc` does
            seen = server.events
            await asyncio.sleep(HALF_CLOSE_IDLE_TIMEOUT)

    async def _relay_reply(
        self, request: h11.Request, server: _Server, scrubber: Scrubber | None
    ) -> None:
        while isinstance(reply := await self._reply(server), h11.InformationalResponse):
            if request.http_version != b"1.0":
                await self._client.send(_head(reply, scrubber))
            if reply.status_code == 101:
                return
        inflater = None
        if scrubber and request.method != b"HEAD" and reply.status_code not in (204, 304):
            codings = values(reply.headers, b"content-encoding")
            codings = [coding for coding in codings if coding != b"identity"]
            if codings not in ENCODINGS:
                raise Refusal(502, f"hutch cannot check {server.origin.target}'s encoded reply")
            inflater = Inflater() if codings else None
            await self._client.send(_head(reply, scrubber, b"content-encoding"))
        else:
            await self._client.send(_head(reply, scrubber))
        try:
            await self._body(server, scrubber, inflater)
        except zlib.error:
            raise ConnectionAbortedError from None

    async def _reply(self, server: _Server) -> Reply:
        try:
            if isinstance(reply := await server.receive(), Reply):
                return reply
        except (OSError, h11.RemoteProtocolError):
            pass
        if server.is_reused:  # it closed as we sent; abort too, so that the client retries
            raise ConnectionAbortedError
        raise Unreachable(server.origin.target, "it sent no valid HTTP reply")

    async def _body(
        self, server: _Server, scrubber: Scrubber | None, inflater: Inflater | None
    ) -> None:
        while isinstance(event := await server.receive(), h11.Data):
            if not scrubber:
                await self._client.send(event)
                continue
            for chunk in inflater.feed(event.data) if inflater else [event.data]:
                await self._send_data(scrubber.feed(chunk))
        if inflater:
            inflater.end()
        await self._send_data(scrubber.end() if scrubber else b"")
        await self._client.send(h11.EndOfMessage())

    async def _send_data(self, data: bytes) -> None:
        if data:
            await self._client.send(h11.Data(data=data))
        await asyncio.sleep(0)  # one read can inflate to hundreds of chunks


def _head(reply: Reply, scrubber: Scrubber | None, *dropped: bytes) -> Reply:
    headers, reason = without(messages.reply_headers(reply), *dropped), reply.reason
    if scrubber:
        clean, reason = scrubber.whole, scrubber.whole(reason)
        headers = without(headers, b"accept-ranges", b"content-length")
        headers = [(clean(key), clean(value)) for key, value in headers]
    return type(reply)(status_code=reply.status_code, reason=reason, headers=headers)
