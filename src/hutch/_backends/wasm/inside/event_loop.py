"""An event loop for asyncio where there are no threads, and no sockets to wake it with."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

_A_DAY = 86400


class _Sleeper:
    def select(self, timeout: float | None) -> list[Any]:
        if timeout != 0:
            time.sleep(_A_DAY if timeout is None else timeout)
        return []


class EventLoop(asyncio.BaseEventLoop):
    _selector = _Sleeper()

    def _process_events(self, events: object) -> None:
        """There are no I/O events, only timers."""

    def _write_to_self(self) -> None:
        """Nothing else runs while it sleeps."""

    def run_in_executor(
        self, executor: object, func: Callable[..., Any], *args: object
    ) -> "asyncio.Future[Any]":
        """Call `func` synchronously, blocking the loop."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def install() -> None:
    asyncio.events._get_event_loop_policy()._loop_factory = EventLoop  # type: ignore[attr-defined]
