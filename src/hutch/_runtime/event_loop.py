"""hutch's own event loop, on a daemon thread.

Every sandbox lives here, so its deadlines hold whatever the caller's thread or loop is doing, and
it can be used from any of them. Nothing that can block runs here: see `in_thread`.
"""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from hutch._model.errors import SandboxClosedError
from hutch._runtime import resource_errors, tracebacks
from hutch._runtime.process_state import PerProcess

_T = TypeVar("_T")

_DESCRIPTORS_OF_A_LOOP = 3

log = logging.getLogger("hutch")


class _Runner:
    """A forked child leaves its parent's untouched: the selector is shared with the parent."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self.tasks: set[asyncio.Task[Any]] = set()


_runner = PerProcess(_Runner)


class WrappedExit(Exception):
    """Carries a `SystemExit`, or the like, from a caller's code across the loop and back to it.

    Unwrapped, asyncio would take one for a request to stop the loop or to cancel a task.
    """

    def __init__(self, original: BaseException) -> None:
        super().__init__(original)
        self.original = self.__cause__ = original


def unwrap(error: BaseException) -> BaseException:
    return error.original if isinstance(error, WrappedExit) else error


def loop() -> asyncio.AbstractEventLoop:
    runner = _runner.value
    if runner.loop:  # without the lock, which a finaliser could find its own thread holding
        return runner.loop
    with runner.lock:
        if runner.loop is None:
            try:
                resource_errors.require_descriptors(_DESCRIPTORS_OF_A_LOOP)
            except OSError as error:
                resource_errors.report_fd_exhaustion("start hutch's event loop", error)
                raise
            fresh = asyncio.SelectorEventLoop()
            fresh.set_exception_handler(_on_unhandled)
            runner.thread = threading.Thread(target=_run, args=[fresh], name="hutch", daemon=True)
            runner.thread.start()
            runner.loop = fresh
        return runner.loop


def _run(own: asyncio.AbstractEventLoop) -> None:
    while True:
        # From an object of the caller's, or its backend. Whoever awaits that task gets it too.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            own.run_forever()


def _on_unhandled(_: object, context: dict[str, Any]) -> None:
    if error := context.get("exception"):  # asyncio's own message would quote arguments
        if not isinstance(error, ConnectionError):  # the reading side reports those
            log_failure(error, "background work failed")
    else:
        log.warning("%s", context["message"])


def log_failure(error: BaseException, message: str, *args: object) -> None:
    """For errors with no caller to raise them to. A closed sandbox is logged only as debug."""
    level = logging.DEBUG if isinstance(error, SandboxClosedError) else logging.WARNING
    if log.isEnabledFor(level):
        log.log(level, f"{message}\n%s", *args, tracebacks.without_messages(error), stacklevel=2)


def call_soon(function: Callable[..., object], *args: object) -> None:
    """From any thread."""
    loop().call_soon_threadsafe(function, *args, context=contextvars.Context())


def is_current() -> bool:
    return threading.current_thread() is _runner.value.thread


def background(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Start a task that belongs to no caller, and that goes on if its starter is cancelled.

    An exception that is never retrieved is logged when the task is freed.
    """
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    tasks = _runner.value.tasks
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


async def uninterrupted(
    work: Coroutine[Any, Any, _T], undo: Callable[[_T], Awaitable[object]] | None = None
) -> _T:
    """A cancellation waits for `work` to end, and for `undo` to be done with its result."""
    task = background(work)
    try:
        await within(None, task)
    except asyncio.CancelledError:
        await within(None, background(_undo_once_done(task, undo)))
        raise
    return task.result()


async def _undo_once_done(
    task: asyncio.Task[_T], undo: Callable[[_T], Awaitable[object]] | None
) -> None:
    result = await task
    if undo:
        await undo(result)


def settle(future: asyncio.Future[Any], value: object, error: BaseException | None = None) -> None:
    """Finish a future, unless it is already done or cancelled."""
    if isinstance(error, StopIteration):  # which a future refuses, and would then never finish
        cause, error = error, RuntimeError("a callback or a stream raised StopIteration")
        error.__cause__ = cause
    elif not isinstance(error, Exception | None):
        error = WrappedExit(error)
    if not future.done():
        future.set_result(value) if error is None else future.set_exception(error)


async def in_thread(function: Callable[..., _T], *args: object) -> _T:
    """As `asyncio.to_thread`, whose pool would hold up the caller's exit."""
    running = asyncio.get_running_loop()
    future: asyncio.Future[_T] = running.create_future()

    def work() -> None:
        try:
            running.call_soon_threadsafe(settle, future, function(*args))
        except BaseException as error:
            running.call_soon_threadsafe(settle, future, None, error)

    threading.Thread(target=work, name="hutch-worker", daemon=True).start()
    return await future


async def readable(fd: int, timeout: float | None) -> bool:
    """Wait until `fd` can be read. False if the time runs out first."""
    running = asyncio.get_running_loop()
    return await _ready(running.add_reader, running.remove_reader, fd, timeout)


async def writable(fd: int, timeout: float | None) -> bool:
    running = asyncio.get_running_loop()
    return await _ready(running.add_writer, running.remove_writer, fd, timeout)


async def _ready(
    watch: Callable[..., object], unwatch: Callable[[int], object], fd: int, timeout: float | None
) -> bool:
    running = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = running.create_future()
    watch(fd, settle, ready, True)
    timer = None if timeout is None else running.call_later(timeout, settle, ready, False)
    try:
        return await ready
    finally:
        unwatch(fd)
        if timer:
            timer.cancel()


async def within(seconds: float | None, future: asyncio.Future[Any]) -> bool:
    """Wait for `future` without ever cancelling it. False if the time runs out first."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


async def first_of(*futures: asyncio.Future[Any]) -> None:
    """Wait until one is done, without ever cancelling any."""
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def cancel_and_wait(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await within(None, task)
