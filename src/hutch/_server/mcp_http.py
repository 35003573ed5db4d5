"""MCP over streamable HTTP: on loopback, behind a token, with a sandbox for each session."""

import hmac
import socket
from collections.abc import Callable

from mcp import types
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hutch._server.connections import Server
from hutch._server.mcp_tools import Context, McpSession, new_server
from hutch._server.pacing import hold_body

_LARGEST_REQUEST = 32 * 2**20


async def serve_http(
    prototype: McpSession,
    listener: socket.socket,
    token: str,
    *,
    max_clients: int,
    idle_timeout: float,
    on_ready: Callable[[], object],
) -> None:
    """Each client gets a clone of `prototype`, which is started once only as a check."""
    await prototype.start()
    await prototype.close()

    def session_of(context: Context) -> McpSession:
        # The package asks for clean-up on `exit_stack`, but gives handlers no public way to it.
        # Nothing else signals a session's end, and its own tests do the same.
        connection = context.session._connection
        if "sandbox" not in connection.state:
            connection.state["sandbox"] = prototype.clone()
            connection.exit_stack.push_async_callback(connection.state["sandbox"].close)
        session: McpSession = connection.state["sandbox"]
        return session

    app = new_server(session_of).streamable_http_app(
        max_sessions=max_clients,
        session_idle_timeout=idle_timeout,
        max_request_body_size=_LARGEST_REQUEST,
    )
    server = Server(_Guard(app, listener, token), listener, max_body=_LARGEST_REQUEST, ws="none")
    on_ready()
    await server.listen()


class _Guard:
    """Checks where a request is from, its token, its revision of the protocol, and its body."""

    def __init__(self, app: ASGIApp, listener: socket.socket, token: str) -> None:
        address, port = listener.getsockname()
        hosts = [f"{address}:{port}", f"localhost:{port}"]
        origins = [f"http://{host}" for host in hosts]
        self._origin_check = TransportSecurityMiddleware(
            TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)
        )
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http":
            request = Request(scope)
            refusal = (
                await self._origin_check.validate_request(request)
                or self._check_token(request)
                or _check_revision(request)
            )
            try:
                if not refusal and request.method == "POST":
                    receive = await hold_body(scope, receive, _LARGEST_REQUEST)
            except HTTPException as error:
                refusal = PlainTextResponse(f"{error.detail}\n", error.status_code, error.headers)
            except ClientDisconnect:
                return
        await (refusal or self._app)(scope, receive, send)

    def _check_token(self, request: Request) -> Response | None:
        """The package's own check is OAuth's, and would send clients looking for an issuer."""
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if hmac.compare_digest(offered.encode(), self._token) and scheme.lower() == "bearer":
            return None
        advice = "send the header `Authorization: Bearer TOKEN`\n"
        return PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})


def _check_revision(request: Request) -> Response | None:
    """Revisions from 2026-07-28 have no sessions, so clients could not be told apart.

    A client then falls back to `initialize`, unless the error is one of those revisions' own.
    """
    revision = request.headers.get("mcp-protocol-version")
    if revision is None or revision in HANDSHAKE_PROTOCOL_VERSIONS:
        return None
    supported = ", ".join(HANDSHAKE_PROTOCOL_VERSIONS)
    message = f"unsupported MCP-Protocol-Version; use stdio, or one with sessions: {supported}"
    error = {"code": types.INVALID_REQUEST, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
