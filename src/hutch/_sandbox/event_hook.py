"""Delivering events to a sandbox's `on_event`, whether or not a caller is waiting."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hutch._runtime import event_loop, sync_bridge, tracebacks

if TYPE_CHECKING:
    from hutch._model.events import Event

_DELIVERY_TIMEOUT = 2.0


class Hook:
    def __init__(self, function: Callable[[Event], object]) -> None:
        self._function = function
        self._loop: asyncio.AbstractEventLoop | None = None

    async def emit(self, kind: str, **details: Any) -> None:
        from hutch._model import events

        self._loop = sync_bridge.caller_loop() or self._loop
        delivery = self._deliver(getattr(events, kind)(**details))
        if sync_bridge.has_caller():
            await delivery
        else:  # the hook may be waiting for the very command that is waiting for it
            await event_loop.within(_DELIVERY_TIMEOUT, event_loop.background(delivery))

    async def _deliver(self, event: Event) -> None:
        try:
            await sync_bridge.in_caller(self._function, event, loop=self._loop)
        except Exception as error:
            raised = event_loop.unwrap(error)
            event_loop.log.error(
                "on_event raised %s on %s in sandbox %r\n%s",
                type(raised).__name__,
                event.kind,
                event.sandbox_id,
                tracebacks.without_messages(raised),
            )
