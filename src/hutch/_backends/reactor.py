"""hutch's own event loop, on a daemon thread.

Every sandbox lives here, so its deadlines hold whatever the caller's thread or loop is doing, and
it can be used from any of them. Nothing that can block runs here: see `in_thread`.
"""

import asyncio
import contextvars
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from hutch._backends import shortages

_T = TypeVar("_T")

_DESCRIPTORS_OF_A_LOOP = 3

log = logging.getLogger("hutch")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None
_tasks: set[asyncio.Task[Any]] = set()


def loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    if _loop is not None:  # without the lock, which a finaliser could find its own thread holding
        return _loop
    with _lock:
        if _loop is None:
            with shortages.needing_descriptors("start hutch's event loop"):
                shortages.require_descriptors(_DESCRIPTORS_OF_A_LOOP)
            fresh = asyncio.SelectorEventLoop()
            _thread = threading.Thread(target=fresh.run_forever, name="hutch", daemon=True)
            _thread.start()
            _loop = fresh
        return _loop


def call_soon(function: Callable[..., object], *args: object) -> None:
    """From any thread."""
    loop().call_soon_threadsafe(function, *args, context=contextvars.Context())


def is_current() -> bool:
    return threading.current_thread() is _thread


def background(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Start a task that belongs to no caller, and that goes on if its starter is cancelled."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_retire)
    return task


def _retire(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        # Not its message, which may quote a command or its output.
        log.debug("background work failed: %s", type(error).__name__)


def settle(future: asyncio.Future[Any], value: object, error: BaseException | None = None) -> None:
    """Finish a future, unless its waiter has given up."""
    if isinstance(error, StopIteration):  # which a future refuses, and would then never finish
        cause, error = error, RuntimeError("a callback or a stream raised StopIteration")
        error.__cause__ = cause
    if not future.done():
        future.set_result(value) if error is None else future.set_exception(error)


async def in_thread(function: Callable[..., _T], *args: object) -> _T:
    """As `asyncio.to_thread`, whose pool would hold up the caller's exit."""
    running = asyncio.get_running_loop()
    future: asyncio.Future[_T] = running.create_future()

    def work() -> None:
        try:
            running.call_soon_threadsafe(settle, future, function(*args))
        except Exception as error:
            running.call_soon_threadsafe(settle, future, None, error)

    threading.Thread(target=work, name="hutch-worker", daemon=True).start()
    return await future


async def readable(fd: int, timeout: float | None) -> bool:
    """Wait until `fd` can be read. False if the time runs out first."""
    running = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = running.create_future()
    running.add_reader(fd, settle, ready, True)
    timer = None if timeout is None else running.call_later(timeout, settle, ready, False)
    try:
        return await ready
    finally:
        running.remove_reader(fd)
        if timer:
            timer.cancel()


async def within(seconds: float | None, future: asyncio.Future[Any]) -> bool:
    """Wait for `future` without ever cancelling it. False if the time runs out first."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


def _start_over() -> None:
    """The parent's loop is left untouched: its selector is shared with the parent."""
    global _lock, _loop, _thread
    _lock, _loop, _thread = threading.Lock(), None, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over)
