"""A sandbox whose network events go to hutch's own code, on hutch's loop."""

from collections.abc import Awaitable, Callable
from typing import Any

from hutch._sandbox.core import Core


class NetworkObservedCore(Core):
    """A hook would run in a caller, who may be waiting for it to end, and turn on usage polling."""

    listener: Callable[[dict[str, Any]], Awaitable[None]] | None = None

    async def emit(self, kind: str, **details: Any) -> None:
        if self.listener and kind in ("NetworkAllowed", "NetworkDenied"):
            await self.listener({"kind": kind, **details})
