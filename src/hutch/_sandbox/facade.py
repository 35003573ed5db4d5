"""Turning a coroutine method of an implementation into a blocking or an awaitable public one."""

import functools
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from hutch._runtime.sync_bridge import Undo, await_for, clean_up, wait_for

_Core = TypeVar("_Core")
_P = ParamSpec("_P")
_T = TypeVar("_T")
_Handle = TypeVar("_Handle", bound="Facade[Any]")

_END: Any = object()

# Kept from the collector, which would finalise one on its own thread while the loop closes it.
_unclosed: set[AsyncGenerator[Any]] = set()


class Facade(Generic[_Core]):
    _core: _Core
    _owner: object

    @classmethod
    def _over(cls: type[_Handle], core: _Core, owner: object = None) -> _Handle:
        """`owner` is kept alive: a sandbox closes when nothing refers to it any more."""
        handle = cls.__new__(cls)
        handle._core, handle._owner = core, owner
        return handle


def blocking(
    method: Callable[Concatenate[_Core, _P], Coroutine[Any, Any, _T]],
    undo: Callable[[_Core, _T], Awaitable[object]] | None = None,
) -> Callable[Concatenate[Facade[_Core], _P], _T]:
    """`undo` gets a result that the caller is interrupted before taking."""

    def call(self: Facade[_Core], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        work = method(self._core, *args, **kwargs)
        return wait_for(work, undo and functools.partial(undo, self._core))

    return _named_after(method, call)


def awaitable(
    method: Callable[Concatenate[_Core, _P], Coroutine[Any, Any, _T]],
    undo: Callable[[_Core, _T], Awaitable[object]] | None = None,
) -> Callable[Concatenate[Facade[_Core], _P], Coroutine[Any, Any, _T]]:
    async def call(self: Facade[_Core], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        work = method(self._core, *args, **kwargs)
        return await await_for(work, undo and functools.partial(undo, self._core))

    return _named_after(method, call)


def blocking_handle(
    method: Callable[Concatenate[_Core, _P], Coroutine[Any, Any, _T]],
    handle: type[_Handle],
    undo: Undo[_T] | None,
) -> Callable[Concatenate[Facade[_Core], _P], _Handle]:
    """For a method that returns an implementation, which `handle` is the facade of."""

    def call(self: Facade[_Core], /, *args: _P.args, **kwargs: _P.kwargs) -> _Handle:
        return handle._over(wait_for(method(self._core, *args, **kwargs), undo), self)

    return _named_after(method, call)


def awaitable_handle(
    method: Callable[Concatenate[_Core, _P], Coroutine[Any, Any, _T]],
    handle: type[_Handle],
    undo: Undo[_T] | None,
) -> Callable[Concatenate[Facade[_Core], _P], Coroutine[Any, Any, _Handle]]:
    async def call(self: Facade[_Core], /, *args: _P.args, **kwargs: _P.kwargs) -> _Handle:
        return handle._over(await await_for(method(self._core, *args, **kwargs), undo), self)

    return _named_after(method, call)


def blocking_iterator(
    method: Callable[Concatenate[_Core, _P], AsyncGenerator[_T]],
) -> Callable[Concatenate[Facade[_Core], _P], Iterator[_T]]:
    def iterate(self: Facade[_Core], /, *args: _P.args, **kwargs: _P.kwargs) -> Iterator[_T]:
        items, reader = method(self._core, *args, **kwargs), threading.current_thread()
        try:
            while (item := wait_for(_next(items))) is not _END:
                yield item
                reader = threading.current_thread()
        finally:
            clean_up(_close(items), owner=reader)

    return _named_after(method, iterate)


def async_iterator(
    method: Callable[Concatenate[_Core, _P], AsyncGenerator[_T]],
) -> Callable[Concatenate[Facade[_Core], _P], AsyncIterator[_T]]:
    async def iterate(
        self: Facade[_Core], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> AsyncIterator[_T]:
        items = method(self._core, *args, **kwargs)
        try:
            while (item := await await_for(_next(items))) is not _END:
                yield item
        finally:
            await await_for(_close(items))

    return _named_after(method, iterate)


async def _next(items: AsyncGenerator[_T]) -> _T:
    _unclosed.add(items)
    return await anext(items, _END)


async def _close(items: AsyncGenerator[Any]) -> None:
    _unclosed.discard(items)
    await items.aclose()


def _named_after(method: Callable[..., Any], wrapper: _T) -> _T:
    functools.update_wrapper(wrapper, method, ("__name__", "__doc__"))  # type: ignore[arg-type]
    return wrapper
