"""Running a coroutine on hutch's loop for a caller that blocks, or that awaits on its own loop.

While the caller waits it also runs its own callbacks, so those see its thread and context, and a
slow one blocks only its own command.

An interruption, be it Ctrl-C or a task's cancellation, can come when the work has just succeeded.
So work whose result must be closed comes with an `undo`, which gets what the caller never will.
"""

import asyncio
import contextlib
import contextvars
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from hutch._runtime import event_loop

_T = TypeVar("_T")
Undo = Callable[[_T], Awaitable[object]]

_SIGNAL_POLL = 0.2


class _CallbackRequest(NamedTuple):
    function: Callable[..., Any]
    args: tuple[object, ...]
    future: asyncio.Future[Any]

    def answer(self, value: object, error: Exception | None = None) -> None:
        self.future.get_loop().call_soon_threadsafe(event_loop.settle, self.future, value, error)


class _BridgedCall(Generic[_T]):
    def __init__(
        self,
        work: Coroutine[Any, Any, _T],
        undo: Undo[_T] | None,
        post: Callable[[_CallbackRequest | None], object],
        caller_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.post = post
        self.caller_loop = caller_loop
        self.finished = False
        self.cleaned_up = False
        self.detached = False
        self.unanswered: set[asyncio.Future[Any]] = set()
        self._work = work
        self._undo = undo
        self._task: asyncio.Task[_T] | None = None
        try:
            self._loop = event_loop.loop()
        except BaseException:
            work.close()  # or Python warns that it was never awaited
            raise

    def begin(self) -> None:
        self._loop.call_soon_threadsafe(self._begin, context=contextvars.Context())

    def result(self) -> _T:
        assert self._task
        if (error := self._task.exception()) is not None:
            raise event_loop.unwrap(error)
        return self._task.result()

    def abandon(self) -> None:
        """The caller will not take the result."""
        self._loop.call_soon_threadsafe(lambda: event_loop.background(self._cancel_and_undo()))

    def detach(self) -> None:
        """The caller has stopped waiting, so the cleanup must finish without it."""
        self._loop.call_soon_threadsafe(self._detach)

    def _detach(self) -> None:
        self.detached = True
        for future in self.unanswered:
            future.cancel()

    def _begin(self) -> None:
        _current.set(self)
        self._task = self._loop.create_task(self._work)
        # On the loop's next turn, so after the writes that the work queued. The caller may then
        # hold the GIL for long.
        self._task.add_done_callback(self._finish)

    def _finish(self, _: object) -> None:
        self.finished = True
        self.post(None)

    async def _cancel_and_undo(self) -> None:
        """This runs after the work's first step: a `close` that has begun goes on to its end."""
        _current.set(self)
        try:
            if (task := self._task) is None:
                self._work.close()
                return
            was_running = task.cancel()
            await event_loop.within(None, task)
            if task.cancelled():
                return
            if (error := task.exception()) is None:
                if self._undo:
                    await self._undo(task.result())
            elif was_running:
                event_loop.log_failure(error, "an interrupted call failed as it stopped")
        finally:
            self.cleaned_up = True
            self.post(None)


_current: contextvars.ContextVar[_BridgedCall[Any] | None] = contextvars.ContextVar(
    "bridged_call", default=None
)


def next_from(queue: SimpleQueue[_T]) -> _T:
    """A plain `get` sleeps through a signal that comes just before, or to another thread."""
    handles_signals = threading.current_thread() is threading.main_thread()
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=_SIGNAL_POLL if handles_signals else None)


def wait_for(work: Coroutine[Any, Any, _T], undo: Undo[_T] | None = None) -> _T:
    """Block until `work` is done. Ctrl-C cancels it, and is raised after its cleanup."""
    mailbox: SimpleQueue[_CallbackRequest | None] = SimpleQueue()
    call = _BridgedCall(work, undo, mailbox.put)

    def run_next_callback() -> None:
        if (request := next_from(mailbox)) and not request.future.done():
            try:
                request.answer(_call_sync(request.function, *request.args))
            except Exception as error:
                request.answer(None, error)

    try:
        call.begin()
        while not call.finished:
            run_next_callback()
    except BaseException:
        call.abandon()
        try:
            while not call.cleaned_up:
                run_next_callback()
        finally:
            call.detach()
        raise
    return call.result()


async def await_for(work: Coroutine[Any, Any, _T], undo: Undo[_T] | None = None) -> _T:
    """As `wait_for`, for a task. Cancelling the task cancels `work`."""
    loop = asyncio.get_running_loop()
    mailbox: asyncio.Queue[_CallbackRequest | None] = asyncio.Queue()

    def post(request: _CallbackRequest | None) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            loop.call_soon_threadsafe(mailbox.put_nowait, request)

    call = _BridgedCall(work, undo, post, loop)

    async def run_next_callback() -> None:
        if (request := await mailbox.get()) and not request.future.done():
            try:
                request.answer(await _call(request.function, *request.args))
            except Exception as error:
                request.answer(None, error)

    try:
        call.begin()
        while not call.finished:
            await run_next_callback()
    except BaseException as error:
        call.abandon()
        try:
            # After GeneratorExit nothing may be awaited.
            while not call.cleaned_up and not isinstance(error, GeneratorExit):
                await run_next_callback()
        finally:
            call.detach()
        raise
    return call.result()


def clean_up(work: Coroutine[Any, Any, object], *, owner: threading.Thread | None = None) -> None:
    """For finalisers, which may run at exit, and on any thread. Only `owner` waits for the work.

    Garbage can be collected on hutch's loop, or on a thread that the loop is waiting for.
    """
    if sys.is_finalizing():
        work.close()
    elif owner and owner is threading.current_thread() and not event_loop.is_current():
        wait_for(work)
    else:
        event_loop.call_soon(event_loop.background, work)


def has_caller() -> bool:
    call = _current.get()
    return call is not None and not call.detached


def caller_loop() -> asyncio.AbstractEventLoop | None:
    call = _current.get()
    return call.caller_loop if call else None


async def in_caller(
    function: Callable[..., Any], *args: object, loop: asyncio.AbstractEventLoop | None = None
) -> Any:
    """Have the waiting caller run `function`. With none waiting, `loop` or a thread runs it."""
    if (call := _current.get()) and not call.detached:
        future = asyncio.get_running_loop().create_future()
        call.unanswered.add(future)
        call.post(_CallbackRequest(function, args, future))
        try:
            return await future
        finally:
            call.unanswered.discard(future)
    if loop and loop.is_running():
        return await on_loop(loop, function, *args)
    return await event_loop.in_thread(_call_sync, function, *args)


async def on_loop(
    loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: object
) -> Any:
    """Have another thread's loop run `function`. What that raises stops neither loop."""
    answer = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_in_task(function, *args), loop))
    try:
        await event_loop.within(None, answer)
    finally:
        answer.cancel()
    try:
        return answer.result()
    except Exception:
        raise
    except BaseException as error:
        raise event_loop.WrappedExit(error) from error


async def _in_task(function: Callable[..., Any], *args: object) -> Any:
    try:
        return await _call(function, *args)
    except (SystemExit, KeyboardInterrupt) as error:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and isinstance(error, KeyboardInterrupt):
            raise  # Ctrl-C, which is meant for the whole program
        raise event_loop.WrappedExit(error) from error


async def _call(function: Callable[..., Any], *args: object) -> Any:
    value = function(*args)
    return await value if inspect.isawaitable(value) else value


def _call_sync(function: Callable[..., Any], *args: object) -> Any:
    value = function(*args)
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(f"{function!r} is async, which needs hutch's async API; use AsyncSandbox")
    return value
