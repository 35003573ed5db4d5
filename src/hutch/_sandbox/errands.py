"""Running a coroutine on hutch's loop for a caller that blocks, or that awaits on its own loop.

While the caller waits it also runs its own callbacks, so those see its thread and context, and a
slow one holds up only its own command.
"""

import asyncio
import contextlib
import contextvars
import inspect
import sys
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from hutch._backends import reactor

_T = TypeVar("_T")


class _Request(NamedTuple):
    function: Callable[..., Any]
    args: tuple[object, ...]
    future: asyncio.Future[Any]

    def answer(self, value: object, error: Exception | None = None) -> None:
        self.future.get_loop().call_soon_threadsafe(reactor.settle, self.future, value, error)


class _Errand(Generic[_T]):
    task: asyncio.Task[_T]

    def __init__(
        self,
        work: Coroutine[Any, Any, _T],
        post: Callable[[_Request | None], object],
        caller_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.post = post
        self.caller_loop = caller_loop
        self.finished = False
        self.deserted = False
        self.unanswered: set[asyncio.Future[Any]] = set()
        try:
            self._loop = reactor.loop()
        except BaseException:
            work.close()  # or Python warns that it was never awaited
            raise
        self._loop.call_soon_threadsafe(self._begin, work, context=contextvars.Context())

    def cancel(self) -> None:
        # A turn later, so that the work has begun: a `close` that has begun goes on to its end.
        self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: self.task.cancel())

    def desert(self) -> None:
        """The caller has stopped waiting, so the work must wind up without it."""
        self._loop.call_soon_threadsafe(self._desert)

    def _desert(self) -> None:
        self.deserted = True
        for future in self.unanswered:
            future.cancel()

    def _begin(self, work: Coroutine[Any, Any, _T]) -> None:
        _current.set(self)
        self.task = self._loop.create_task(work)
        self.task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[_T]) -> None:
        if not task.cancelled():
            task.exception()  # an interrupted caller will not ask for it
        self.finished = True
        self.post(None)


_current: contextvars.ContextVar[_Errand[Any] | None] = contextvars.ContextVar(
    "errand", default=None
)


def wait_for(work: Coroutine[Any, Any, _T]) -> _T:
    """Block until `work` is done. Ctrl-C cancels it, and is raised once it has wound up."""
    mailbox: SimpleQueue[_Request | None] = SimpleQueue()
    errand = _Errand(work, mailbox.put)

    def attend() -> None:
        while not errand.finished:
            if (request := mailbox.get()) and not request.future.done():
                try:
                    request.answer(_call_plainly(request.function, *request.args))
                except Exception as error:
                    request.answer(None, error)

    try:
        attend()
    except BaseException:
        errand.cancel()
        try:
            attend()
        finally:
            errand.desert()
        raise
    return errand.task.result()


async def await_for(work: Coroutine[Any, Any, _T]) -> _T:
    """As `wait_for`, for a task. Cancelling the task cancels `work`."""
    loop = asyncio.get_running_loop()
    mailbox: asyncio.Queue[_Request | None] = asyncio.Queue()

    def post(request: _Request | None) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            loop.call_soon_threadsafe(mailbox.put_nowait, request)

    errand = _Errand(work, post, loop)

    async def attend() -> None:
        while not errand.finished:
            if (request := await mailbox.get()) and not request.future.done():
                try:
                    request.answer(await _call(request.function, *request.args))
                except Exception as error:
                    request.answer(None, error)

    try:
        await attend()
    except BaseException as error:
        errand.cancel()
        try:
            if not isinstance(error, GeneratorExit):  # after which nothing may be awaited
                await attend()
        finally:
            errand.desert()
        raise
    return errand.task.result()


def clean_up(work: Coroutine[Any, Any, object], *, owner: threading.Thread | None = None) -> None:
    """For finalisers, which may run at exit, and on any thread. Only `owner` waits for the work.

    Garbage can be collected on hutch's loop, or on a thread that the loop is waiting for.
    """
    if sys.is_finalizing():
        work.close()
    elif owner and owner is threading.current_thread() and not reactor.is_current():
        wait_for(work)
    else:
        reactor.call_soon(reactor.background, work)


def has_caller() -> bool:
    errand = _current.get()
    return errand is not None and not errand.deserted


def caller_loop() -> asyncio.AbstractEventLoop | None:
    errand = _current.get()
    return errand.caller_loop if errand else None


async def in_caller(
    function: Callable[..., Any], *args: object, loop: asyncio.AbstractEventLoop | None = None
) -> Any:
    """Have the waiting caller run `function`. With none waiting, `loop` or a thread runs it."""
    if (errand := _current.get()) and not errand.deserted:
        future = asyncio.get_running_loop().create_future()
        errand.unanswered.add(future)
        errand.post(_Request(function, args, future))
        try:
            return await future
        finally:
            errand.unanswered.discard(future)
    if loop and loop.is_running():
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(_call(function, *args), loop)
        )
    return await reactor.in_thread(_call_plainly, function, *args)


async def _call(function: Callable[..., Any], *args: object) -> Any:
    value = function(*args)
    return await value if inspect.isawaitable(value) else value


def _call_plainly(function: Callable[..., Any], *args: object) -> Any:
    value = function(*args)
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(f"{function!r} is async, which needs hutch's async API; use AsyncSandbox")
    return value
