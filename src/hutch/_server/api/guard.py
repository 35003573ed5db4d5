"""What every request passes first: who may ask, from where, and how much it may send."""

import asyncio
import base64
import binascii
import hmac
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs, urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hutch._model.sizes import format_size
from hutch._server.api import replies
from hutch._server.service import Service, Stopping

_FUSION = "/run_code"
_OPEN_TO_ALL = "/health"
_WHILE_STOPPING = ("/metrics", _OPEN_TO_ALL)
_BODIES_HELD = 16  # of the largest size; more, if they are smaller
_LONGEST_SILENCE = 60.0


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._settings = service.settings
        self._held = 0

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
            with self._service.working(), self._bounded(scope, receive) as bounded:
                await self._app(scope, bounded, counted)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers, path, token = Headers(scope=scope), scope["path"], self._settings.token
        # No page is served here, so whatever a page sends is from another site.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return HTTPException(403, "requests from web pages are refused")
        if token is None and not _names_loopback(headers.get("host", "")):
            # A page whose own name has been pointed at this machine sends that name.
            return HTTPException(403, "without a token, this server answers only to localhost")
        if token and path != _OPEN_TO_ALL and not _has_token(scope, headers, token):
            advice = "send the header `Authorization: Bearer TOKEN`"
            advice += ", or add ?token=TOKEN to the URL" if path == _FUSION else ""
            return HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        if self._service.stopping and path not in _WHILE_STOPPING:
            return HTTPException(503, str(Stopping()), {"Retry-After": "1"})
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > self._settings.max_body and _is_held(scope):
            return self._too_large()
        return None

    @contextmanager
    def _bounded(self, scope: Scope, receive: Receive) -> Iterator[Receive]:
        size, complete = 0, False

        async def bounded() -> Message:
            nonlocal size, complete
            try:
                async with asyncio.timeout(None if complete else _LONGEST_SILENCE):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "the body stopped coming; send it again") from None
            complete = not message.get("more_body")
            if _is_held(scope) and (more := len(message.get("body", b""))):
                size, self._held = size + more, self._held + more
                if size > self._settings.max_body:
                    raise self._too_large()
                if self._held > _BODIES_HELD * self._settings.max_body:
                    advice = "the server holds too many large requests; send fewer at once"
                    status = 504 if scope["path"] == _FUSION else 429
                    raise HTTPException(status, advice, replies.retry_after(self._service))
            return message

        try:
            yield bounded
        finally:
            self._held -= size

    def _too_large(self) -> HTTPException:
        return HTTPException(
            413,
            f"the body is larger than {format_size(self._settings.max_body)}; PUT large files "
            "into a sandbox, or have the operator raise --max-body",
        )


def _is_held(scope: Scope) -> bool:
    """A file is streamed into its sandbox, whose `disk` bounds it."""
    return scope.get("method") != "PUT"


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
