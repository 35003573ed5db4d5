"""Middleware that checks every request's authentication, origin and body size."""

import base64
import binascii
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hutch._os import socket_owner
from hutch._server import pacing
from hutch._server.api import replies
from hutch._server.service import Service, Stopping

_FUSION = "/run_code"
_OPEN_TO_ALL = "/health"
_WHILE_STOPPING = ("/metrics", _OPEN_TO_ALL)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class RequestGuard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._settings = service.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if "status" in message:
                route = getattr(scope.get("route"), "path", "none")
                self._service.metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        if refusal := self._refusal(scope):
            await replies.refusal(refusal)(scope, receive, counted)
        elif scope["type"] != "http":
            await self._app(scope, receive, send)
        else:
            with self._service.working():
                app = self._app
                try:
                    receive = await self._buffer_body(scope, receive)
                except (HTTPException, ClientDisconnect) as error:
                    app = replies.failure(self._service, error)
                await app(scope, receive, counted)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers, path, token = Headers(scope=scope), scope["path"], self._settings.token
        # No page is served here, so whatever a page sends is from another site.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return HTTPException(403, "requests from web pages are refused")
        if token is None and not _names_loopback(headers.get("host", "")):
            # DNS rebinding: a page whose name resolves to this machine sends that name.
            return HTTPException(403, "without a token, this server answers only to localhost")
        if token is None and path != _OPEN_TO_ALL and not _is_own_user(scope):
            return HTTPException(
                403,
                "without a token, this server answers only to the user who started it; "
                "start your own, or have its operator set HUTCH_TOKEN",
            )
        if token and path != _OPEN_TO_ALL and not _has_token(scope, headers, token):
            advice = "send the header `Authorization: Bearer TOKEN`"
            advice += ", or add ?token=TOKEN to the URL" if path == _FUSION else ""
            return HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        if self._service.stopping and path not in _WHILE_STOPPING:
            return HTTPException(503, str(Stopping()), {"Retry-After": "1"})
        return None

    async def _buffer_body(self, scope: Scope, receive: Receive) -> Receive:
        """Except for a file, which is streamed into its sandbox, whose `disk` bounds it."""
        if scope["method"] != "POST" or scope["path"] == _OPEN_TO_ALL:
            return receive
        try:
            return await pacing.hold_body(scope, receive, self._settings.max_body)
        except pacing.TooLarge as error:
            advice = "PUT large files into a sandbox, or have the operator raise --max-body"
            raise HTTPException(413, f"{error.detail}; {advice}") from None
        except pacing.NoRoom as error:
            status = 504 if scope["path"] == _FUSION else 429
            raise HTTPException(status, error.detail, replies.retry_after(self._service)) from None


def _is_own_user(scope: Scope) -> bool:
    """A client that has already disconnected has no address."""
    return bool(scope["client"]) and socket_owner.is_own_user(scope["client"], scope["server"])


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    return False


def _has_token(scope: Scope, headers: Headers, token: str) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered = [credentials.strip().encode()] if scheme.lower() == "bearer" else []
    if scope["path"] == _FUSION:  # its clients can be given nothing but a URL
        # A "+" in a token is meant as one.
        query = parse_qs(scope["query_string"].decode("latin-1").replace("+", "%2B"))
        offered += [each.encode() for each in query.get("token", [])[:1]]
        if scheme.lower() == "basic":
            with suppress(binascii.Error):
                offered.append(base64.b64decode(credentials.encode()).partition(b":")[2])
    return any(hmac.compare_digest(each, token.encode()) for each in offered)
