"""`hutch serve`, from the start-up check to shutdown. It all runs on hutch's own event loop."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import Any

from hutch._backends.remote.link import LARGEST_MESSAGE
from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import in_caller
from hutch._sandbox.provision import lasting_core
from hutch._server.api.app import new_app
from hutch._server.ceiling import Ceiling
from hutch._server.connections import MAX_CONNECTIONS, Server
from hutch._server.service import Service, Settings

_PING_INTERVAL = 20.0
_PING_TIMEOUT = 60.0


async def serve(
    options: Mapping[str, Any],
    settings: Settings,
    listener: socket.socket,
    signals: asyncio.Queue[object],
    on_ready: Callable[[Ceiling], object],
) -> None:
    """At the first of `signals`, finish what is under way. At the second, do not."""
    service = Service(await _verify_options(options), settings)
    server = Server(
        new_app(service),
        listener,
        max_body=settings.max_body,
        max_connections=max(MAX_CONNECTIONS, 2 * (settings.concurrency + settings.queue)),
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=LARGEST_MESSAGE,
        ws_per_message_deflate=False,
        ws_ping_interval=_PING_INTERVAL,
        ws_ping_timeout=_PING_TIMEOUT,
    )
    serving = event_loop.background(server.listen())
    await in_caller(on_ready, service.ceiling)
    await _wait_first(serving, event_loop.background(signals.get()))
    draining, second_signal = (
        event_loop.background(service.drain()),
        event_loop.background(signals.get()),
    )
    dropping = event_loop.background(server.drop_stalled_requests())
    await _wait_first(serving, draining, second_signal, timeout=settings.grace)
    dropping.cancel()
    server.should_exit = True
    await serving
    await service.close()  # last, so that no client attributes this to its code


async def _verify_options(options: Mapping[str, Any]) -> Ceiling:
    """Whatever is wrong with the options is found now, and not by the first client."""
    core = lasting_core(options)
    try:
        await core.start()
    finally:
        await core.close()
    return Ceiling(options, core.instance.backend)


async def _wait_first(*tasks: asyncio.Task[Any], timeout: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
