"""The routes, put together behind the guard."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, FastAPI, Request, Response, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import hutch
from hutch._backends.remote.link import PATH
from hutch._runtime import event_loop
from hutch._server.api import replies, runs, sandbox_fusion, sandboxes, schemas
from hutch._server.api.guard import RequestGuard
from hutch._server.link.client_connection import ServerLink
from hutch._server.pacing import transfer_of
from hutch._server.service import Service


def new_app(service: Service) -> ASGIApp:
    app = FastAPI(
        title="hutch",
        version=hutch.__version__,
        description="Run code that an AI agent wrote, without trusting it.",
        # Their pages load scripts from another site.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": schemas.Failure}, "5XX": {"model": schemas.Failure}},
        generate_unique_id_function=lambda route: route.name,
    )

    async def on_error(request: Request, error: Exception) -> Response:
        return replies.failure(service, error)

    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(_ErrorMiddleware, service)
    for routes in (runs.routes, sandbox_fusion.routes, sandboxes.routes, _status_routes):
        app.include_router(routes(service))

    @app.websocket(PATH)
    async def link(websocket: WebSocket) -> None:
        await _serve_link(service, websocket)

    return RequestGuard(app, service)


class _ErrorMiddleware:
    """Turns any error into a response, or closes the connection if a response has begun."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = scope["type"] != "http"

        async def watched(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except Exception as error:
            response = replies.failure(self._service, error)
            if not begun:
                await response(scope, receive, send)


def _status_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        """200 while it takes work, and 503 once it is stopping. It needs no token."""
        if service.stopping:
            return replies.as_json({"status": "stopping"}, 503)
        return replies.as_json({"status": "ok"})

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _serve_link(service: Service, websocket: WebSocket) -> None:
    await websocket.accept()
    client = ServerLink(service, websocket.send_bytes, transfer_of(websocket.scope))

    async def read_all() -> None:
        while not client.ended:
            if (message := (await websocket.receive()).get("bytes")) is None:
                return  # the client disconnected, or sent text
            await client.feed(message)
            await client.wait_for_drain()

    async def write_all() -> None:
        with suppress(WebSocketDisconnect):
            await client.write_all()

    both = [event_loop.background(read_all()), event_loop.background(write_all())]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        client.end()
        for task in both:
            task.cancel()
