"""`Pool` and `AsyncPool`."""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Hashable, Iterator
from typing import Any, Generic, Self, TypeVar, Unpack

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.limits import Unlimited
from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import await_for, clean_up, wait_for
from hutch._sandbox.options import SandboxOptions, check_type, optional_duration
from hutch._sandbox.pool.core import Acquisition, PoolCore, PoolStats as PoolStats
from hutch._sandbox.provision import lasting_core
from hutch._sandbox.sandbox import AsyncSandbox, Sandbox

_Box = TypeVar("_Box", Sandbox, AsyncSandbox)
Timeout = float | Unlimited | None

_DEFAULT_SIZE = 10
_DEFAULT_IDLE_TIMEOUT = 60


class _Pool(Generic[_Box]):
    _box: type[_Box]

    def __init__(
        self,
        size: int | None = None,
        *,
        reuse: bool | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        size = _DEFAULT_SIZE if size is None else size
        if options.get("idle_timeout") is None:
            options["idle_timeout"] = _DEFAULT_IDLE_TIMEOUT
        model = lasting_core(options, also_known=("size", "reuse"))
        _check(size, reuse, options)
        # The cores refer to neither this nor a handle, so that either can be garbage collected.
        self._cores = {os.getpid(): PoolCore(model, size, bool(reuse))}
        self._acquisitions: weakref.WeakKeyDictionary[_Box, list[Acquisition]] = (
            weakref.WeakKeyDictionary()
        )
        weakref.finalize(self, _close_on_gc, self._cores).atexit = False

    @property
    def size(self) -> int:
        return self._core.size

    @property
    def closed(self) -> bool:
        return self._core.closed

    def __repr__(self) -> str:
        return f"<hutch.{type(self).__name__} of {self.size}{', closed' if self.closed else ''}>"

    @property
    def _core(self) -> PoolCore:
        """A forked child starts afresh, and leaves its parent's sandboxes alone."""
        if (pid := os.getpid()) not in self._cores:
            self._cores.setdefault(pid, list(self._cores.values())[-1].sibling())
        return self._cores[pid]

    def _new_acquisition(self, key: Hashable) -> Acquisition:
        try:
            hash(key)
        except TypeError:
            raise PolicyError(
                f"key must be hashable, like text or a number; got {type(key).__name__}"
            ) from None
        return Acquisition(self._core, key)

    def _handle(self, acquisition: Acquisition) -> _Box:
        assert acquisition.checkout
        box = self._box._over(acquisition.checkout.core, self)
        weakref.finalize(box, _release_soon, acquisition, False).atexit = False
        self._acquisitions[box] = [acquisition]
        acquisition.checkout.handed_out = True
        return box

    def _take_acquisition(self, box: _Box, corrupted: object = False) -> Acquisition:
        if not isinstance(corrupted, bool):
            raise PolicyError(f"corrupted={quote(corrupted)} must be True or False")
        if not isinstance(box, self._box) or box not in self._acquisitions:
            raise PolicyError(f"{quote(box)} is not from this pool; release what `acquire` gave")
        try:
            return self._acquisitions[box].pop()  # in one step, as two threads may try
        except IndexError:
            raise PolicyError(
                f"sandbox {quote(box.id)} was released already; release it once for each `acquire`"
            ) from None


class Pool(_Pool[Sandbox]):
    """Sandboxes kept ready. It fills from its first use, and ends them all at `close()`.

    Besides the keywords of `Sandbox`, it takes:

    Args:
        size: The most sandboxes that it holds, in use or not; 10 unless given.
        idle_timeout: Seconds until unused sandboxes are closed; 60 unless given.
        reuse: Reset a released sandbox for the next user, rather than replace it.
    """

    _box = Sandbox

    def start(self) -> None:
        """Begin to fill in the background now, rather than on first use."""
        wait_for(self._core.start())

    def acquire(self, *, key: Hashable = None, timeout: Timeout = None) -> Sandbox:
        """Return a started sandbox, to be given to `release`. Callers are served in order.

        The same `key` gets the same sandbox until that idles out. Raises `PoolTimeoutError` after
        `timeout` seconds, or whatever kept a sandbox from starting.
        """
        acquisition = self._new_acquisition(key)
        with _released_on_failure(acquisition):
            wait_for(acquisition.pool.acquire(acquisition, _parse_timeout(timeout)))
            return self._handle(acquisition)

    def release(self, box: Sandbox, corrupted: bool = False) -> None:
        """Give a sandbox back. A `corrupted` one is closed, whatever `reuse` and its key."""
        acquisition = self._take_acquisition(box, corrupted)
        with _released_on_failure(acquisition, corrupted):
            if not acquisition.pool.belongs_to_parent:
                wait_for(acquisition.pool.release(acquisition, corrupted))

    @contextlib.contextmanager
    def sandbox(self, *, key: Hashable = None, timeout: Timeout = None) -> Iterator[Sandbox]:
        """`acquire`, and `release` at the end of the block unless the block has done so."""
        box = self.acquire(key=key, timeout=timeout)
        try:
            yield box
        finally:
            if self._acquisitions[box]:
                self.release(box)

    def stats(self) -> PoolStats:
        return wait_for(self._core.stats())

    def close(self) -> None:
        """End every sandbox, those in use too. Closing it again does nothing."""
        wait_for(self._core.close())

    def __enter__(self) -> Self:
        core = self._core
        wait_for(core.start(), undo=lambda _: core.close())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncPool(_Pool[AsyncSandbox]):
    """`Pool`, with `async with` and `await`. It returns `AsyncSandbox`es."""

    _box = AsyncSandbox

    async def start(self) -> None:
        await await_for(self._core.start())

    async def acquire(self, *, key: Hashable = None, timeout: Timeout = None) -> AsyncSandbox:
        acquisition = self._new_acquisition(key)
        with _released_on_failure(acquisition):
            await await_for(acquisition.pool.acquire(acquisition, _parse_timeout(timeout)))
            return self._handle(acquisition)

    async def release(self, box: AsyncSandbox, corrupted: bool = False) -> None:
        acquisition = self._take_acquisition(box, corrupted)
        with _released_on_failure(acquisition, corrupted):
            if not acquisition.pool.belongs_to_parent:
                await await_for(acquisition.pool.release(acquisition, corrupted))

    @contextlib.asynccontextmanager
    async def sandbox(
        self, *, key: Hashable = None, timeout: Timeout = None
    ) -> AsyncIterator[AsyncSandbox]:
        box = await self.acquire(key=key, timeout=timeout)
        try:
            yield box
        finally:
            if self._acquisitions[box]:
                await self.release(box)

    async def stats(self) -> PoolStats:
        return await await_for(self._core.stats())

    async def close(self) -> None:
        await await_for(self._core.close())

    async def __aenter__(self) -> Self:
        core = self._core
        await await_for(core.start(), undo=lambda _: core.close())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _check(size: object, reuse: object, options: SandboxOptions) -> None:
    if not isinstance(size, int) or isinstance(size, bool) or size < 1:
        raise PolicyError(f"size={quote(size)} must be a whole number, 1 or more")
    check_type(reuse, bool, "reuse", "True or False")
    for name in ("workspace", "id"):
        if size > 1 and options.get(name) is not None:
            raise PolicyError(f"{name}= fits one sandbox at a time; leave it out, or set size=1")
    if options.get("detach"):
        raise PolicyError("a pool ends its sandboxes itself; leave detach= out")
    if reuse and options.get("workspace") is not None:
        raise PolicyError("reuse=True would clear the files that workspace= keeps; keep one")


def _parse_timeout(timeout: Any) -> float | None:
    is_zero = timeout == 0 and timeout is not False
    return 0.0 if is_zero else optional_duration(timeout, "timeout")


@contextlib.contextmanager
def _released_on_failure(acquisition: Acquisition, corrupted: bool = False) -> Iterator[None]:
    """An interruption can come just before the pool's work, or just after it."""
    try:
        yield
    except BaseException:
        _release_soon(acquisition, corrupted)
        raise


def _release_soon(acquisition: Acquisition, corrupted: bool) -> None:
    if not acquisition.over and not acquisition.pool.belongs_to_parent:
        event_loop.call_soon(acquisition.pool.cancel_or_release, acquisition, corrupted)


def _close_on_gc(cores: dict[int, PoolCore]) -> None:
    if (core := cores.get(os.getpid())) and core.was_used and not core.closed:
        clean_up(core.close())
