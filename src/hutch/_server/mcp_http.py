"""MCP over streamable HTTP: on loopback, behind a token, with a sandbox for each session."""

import hmac
import socket
from collections.abc import Callable

import uvicorn
from mcp import MCPError, types
from mcp.server.context import CallNext, HandlerResult
from mcp.server.transport_security import TransportSecuritySettings
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hutch._server.mcp_tools import Context, Seat, new_server

_LARGEST_REQUEST = 32 * 2**20


async def serve_http(
    pattern: Seat,
    listener: socket.socket,
    token: str,
    *,
    max_clients: int,
    idle_timeout: float,
    on_ready: Callable[[], object],
) -> None:
    """Each client gets a seat like `pattern`, which is only tried, to see that it starts."""
    await pattern.start()
    await pattern.close()

    def seat_of(context: Context) -> Seat:
        # The package asks for clean-up on `exit_stack`, but gives handlers no public way to it.
        connection = context.session._connection
        if "seat" not in connection.state:
            connection.state["seat"] = pattern.another()
            connection.exit_stack.push_async_callback(connection.state["seat"].close)
        seat: Seat = connection.state["seat"]
        return seat

    server = new_server(seat_of)
    server.middleware.append(_insist_on_sessions)
    address, port = listener.getsockname()
    hosts = [f"{address}:{port}", f"localhost:{port}"]
    app = server.streamable_http_app(
        transport_security=TransportSecuritySettings(
            allowed_hosts=hosts, allowed_origins=[f"http://{host}" for host in hosts]
        ),
        max_sessions=max_clients,
        session_idle_timeout=idle_timeout,
        max_request_body_size=_LARGEST_REQUEST,
    )
    config = uvicorn.Config(
        _behind_token(app, token), log_level="warning", ws="none", timeout_graceful_shutdown=1
    )
    on_ready()
    await uvicorn.Server(config).serve([listener])


async def _insist_on_sessions(ctx: Context, call_next: CallNext) -> HandlerResult:
    """Revisions from 2026-07-28 have no sessions, so clients could not be told apart.

    This error is how a client learns to use an earlier one.
    """
    if ctx.protocol_version not in HANDSHAKE_PROTOCOL_VERSIONS:
        raise MCPError(
            types.UNSUPPORTED_PROTOCOL_VERSION,
            "hutch keeps a sandbox for each session; use a revision that has sessions, or stdio",
            {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": ctx.protocol_version},
        )
    return await call_next(ctx)


def _behind_token(app: ASGIApp, token: str) -> ASGIApp:
    """The package's own check is OAuth's, and would send clients looking for an issuer."""
    refusal = PlainTextResponse(
        "send the header `Authorization: Bearer TOKEN`\n", 401, {"WWW-Authenticate": "Bearer"}
    )

    def admits(scope: Scope) -> bool:
        scheme, _, offered = Headers(scope=scope).get("authorization", "").partition(" ")
        return hmac.compare_digest(offered.encode(), token.encode()) and scheme.lower() == "bearer"

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["type"] == "lifespan" or admits(scope) else refusal)(
            scope, receive, send
        )

    return guarded
