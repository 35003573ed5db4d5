"""Delivering a sandbox's events, whether or not a caller is waiting."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from hutch._runtime import event_loop, sync_bridge, tracebacks

if TYPE_CHECKING:  # their classes are slow to make, and most runs have no hook
    from hutch._model.events import Event

NetworkListener = Callable[[dict[str, Any]], Awaitable[None]]

_DELIVERY_TIMEOUT = 2.0


class Events:
    def __init__(self, sandbox_id: str, hook: Callable[[Event], object] | None) -> None:
        self.has_hook = hook is not None
        self.on_network: NetworkListener | None = None
        """For hutch's own code, on its loop. A hook runs in a caller, and turns on polling."""
        self.command_ids = itertools.count(1)
        self._sandbox_id = sandbox_id
        self._hook = hook
        self._loop: asyncio.AbstractEventLoop | None = None

    async def emit(self, kind: str, **details: Any) -> None:
        """`kind` names a class of `_model.events`."""
        if self.on_network and kind in ("NetworkAllowed", "NetworkDenied"):
            await self.on_network({"kind": kind, **details})
        if self._hook is None:
            return
        from hutch._model import events

        self._loop = sync_bridge.caller_loop() or self._loop
        event = getattr(events, kind)(sandbox_id=self._sandbox_id, **details)
        hook = _at_most_once(self._hook) if kind == "SandboxClosed" else self._hook
        delivery = self._deliver(hook, event)
        if not sync_bridge.has_caller():
            # The hook may be waiting for the very command that is waiting for it.
            await event_loop.within(_DELIVERY_TIMEOUT, event_loop.background(delivery))
            return
        try:
            await delivery
        except asyncio.CancelledError:
            if kind == "SandboxClosed":  # the caller may not have got to it, and nothing follows
                event_loop.background(self._deliver(hook, event))
            raise

    async def _deliver(self, hook: Callable[[Event], object], event: Event) -> None:
        try:
            await sync_bridge.in_caller(hook, event, loop=self._loop)
        except Exception as error:
            raised = event_loop.unwrap(error)
            event_loop.log.error(
                "on_event raised %s on %s in sandbox %r\n%s",
                type(raised).__name__,
                event.kind,
                event.sandbox_id,
                tracebacks.without_messages(raised),
            )


def _at_most_once(hook: Callable[[Event], object]) -> Callable[[Event], object]:
    calls = itertools.count()
    return lambda event: None if next(calls) else hook(event)
