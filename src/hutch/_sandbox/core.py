"""A sandbox's life: starting on first use, expiring, closing, and telling its hook."""

import asyncio
import errno
import itertools
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal

from hutch._backends import reactor, selection
from hutch._backends.interface import Connection
from hutch._backends.reactor import log
from hutch._model.errors import PolicyError, SandboxClosedError
from hutch._model.events import Event, SandboxClosed, SandboxCreated, SandboxUsage
from hutch._model.limits import UNLIMITED, Unlimited, parse_duration
from hutch._model.spelling import quote
from hutch._sandbox import errands
from hutch._sandbox.options import Setup, SetupOptions, parse_setup
from hutch._sandbox.upload import seed_items

Reason = Literal["closed", "ttl", "idle_timeout", "lost"]

_WHY_CLOSED = {
    "closed": "is closed",
    "ttl": "reached its ttl",
    "idle_timeout": "was idle for longer than its idle_timeout",
    "lost": "was lost",
}


class SandboxOptions(SetupOptions, total=False):
    """The keywords of `Sandbox`. None means "not given"."""

    id: str | None
    metadata: Mapping[str, Any] | None
    ttl: float | Unlimited | None
    idle_timeout: float | Unlimited | None
    on_event: Callable[[Event], object] | None


_OWN = ("id", "metadata", "ttl", "idle_timeout", "on_event")


class Core:
    """Made on the caller's thread. All else happens on hutch's loop."""

    def __init__(self, setup: Setup, options: Mapping[str, Any]) -> None:
        self.setup = setup
        self.policy = setup.spec.policy
        self.workdir = setup.spec.workdir
        self.id: str = options.get("id") or os.urandom(6).hex()
        self.metadata: dict[str, Any] = dict(options.get("metadata") or {})
        self.hook: Callable[[Event], object] | None = options.get("on_event")
        self.backend: str | None = None
        self.enforced: frozenset[str] = frozenset()
        self.command_ids = itertools.count(1)
        self._ttl = _optional_duration(options.get("ttl"), "ttl")
        self._idle_timeout = _optional_duration(options.get("idle_timeout"), "idle_timeout")
        self._candidates = selection.candidates(setup.backend)
        self._pid = os.getpid()
        self._connection: Connection | None = None
        self._starting = asyncio.Lock()
        self._timers: dict[Reason, asyncio.TimerHandle] = {}
        self._reason: Reason | None = None
        self._hook_loop: asyncio.AbstractEventLoop | None = None
        self._busy = 0

    @classmethod
    def lasting(cls, options: Mapping[str, Any]) -> "Core":
        for name, kind, what in (("id", str, "text"), ("metadata", Mapping, "a mapping")):
            if not isinstance(options.get(name), kind | None):
                raise PolicyError(f"{name}={quote(options[name])} must be {what}")
        check_callback(options.get("on_event"), "on_event")
        shared = {name: value for name, value in options.items() if name not in _OWN}
        return cls(parse_setup(shared, _OWN, single_use=False), options)

    @property
    def closed(self) -> bool:
        lost = self._connection is not None and not self._connection.alive
        return lost or self._reason is not None or self.belongs_to_parent

    @property
    def busy(self) -> bool:
        return self._busy > 0

    @property
    def belongs_to_parent(self) -> bool:
        return os.getpid() != self._pid

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Connection]:
        """The connection, opened if need be. The sandbox is not idle until the block ends."""
        self._refuse_if_closed()
        self._busy += 1
        self._cancel_timer("idle_timeout")
        try:
            yield self._connection or await self._start()
        except SandboxClosedError:
            self._refuse_if_closed()  # which knows why
            raise
        finally:
            self._busy -= 1
            if self._connection and not self._connection.alive:
                self._expire("lost")
            elif self._connection and not self._busy:
                self._set_timer("idle_timeout", self._idle_timeout)

    async def start(self) -> None:
        """Start now, rather than on first use."""
        async with self.use():
            pass

    async def usage(self) -> SandboxUsage:
        """Return what the sandbox is using now."""
        async with self.use() as connection:
            now = await connection.measure()
        return SandboxUsage(now.cpu_time, now.memory, now.peak_memory, now.disk, now.processes)

    async def reset(self) -> None:
        """End every process, and put the files back as they were at the start."""
        async with self.use() as connection:
            await connection.reset()
            await self._seed(connection)

    async def close(self) -> None:
        """End the sandbox and all that runs in it. Closing it again does nothing."""
        await self._end("closed")

    async def emit(self, kind: type[Event], **details: Any) -> None:
        if self.hook is None:
            return
        self._hook_loop = errands.caller_loop() or self._hook_loop
        event = kind(sandbox_id=self.id, **details)
        try:
            await errands.in_caller(self.hook, event, loop=self._hook_loop)
        except Exception:
            log.exception("on_event raised on %s in sandbox %r", kind.kind, self.id)

    def _refuse_if_closed(self) -> None:
        if self.belongs_to_parent:
            raise SandboxClosedError("this sandbox belongs to the parent process; start a new one")
        if self._reason:
            why = _WHY_CLOSED[self._reason]
            raise SandboxClosedError(f"sandbox {quote(self.id)} {why}; start a new one") from None

    async def _start(self) -> Connection:
        async with self._starting:
            self._refuse_if_closed()
            if self._connection:
                return self._connection
            backend, self.enforced = await selection.select(self._candidates, self.setup.spec)
            connection = await backend.open(self.setup.spec)
            self.workdir = connection.workdir
            try:
                await self._seed(connection)
                self._refuse_if_closed()
            except (Exception, asyncio.CancelledError):
                await connection.close()
                raise
            self._connection, self.backend = connection, backend.name
            self._set_timer("ttl", self._ttl)
        log.debug("sandbox %r started on %s", self.id, self.backend)
        await self.emit(SandboxCreated, backend=self.backend)
        return connection

    async def _seed(self, connection: Connection) -> None:
        if not self.setup.files and not self.setup.directories:
            return
        try:
            await connection.unpack((self.workdir,), seed_items(self.setup))
        except OSError as error:
            advice = "raise disk=" if error.errno == errno.ENOSPC else "check files="
            raise PolicyError(
                f"cannot seed {quote(error.filename)}: {error.strerror}; {advice}"
            ) from error

    def _set_timer(self, reason: Reason, seconds: float | None) -> None:
        if seconds is not None and self._reason is None:
            self._timers[reason] = reactor.loop().call_later(seconds, self._expire, reason)

    def _cancel_timer(self, reason: Reason) -> None:
        if timer := self._timers.pop(reason, None):
            timer.cancel()

    def _expire(self, reason: Reason) -> None:
        if self._reason is None:
            self._reason = reason
            reactor.background(self._wind_up(reason))

    async def _end(self, reason: Reason) -> None:
        if self.belongs_to_parent:
            return
        if self._reason is None:
            self._reason = reason
            await self._wind_up(reason)
        elif self._connection:
            await self._connection.close()

    async def _wind_up(self, reason: Reason) -> None:
        for timer in list(self._timers):
            self._cancel_timer(timer)
        async with self._starting:  # a start that is under way sees the reason and undoes itself
            connection = self._connection
        if connection:
            await connection.close()
            log.debug("sandbox %r ended: %s", self.id, reason)
            await self.emit(SandboxClosed, reason=reason)


def check_callback(value: object, name: str) -> None:
    if value is not None and not callable(value):
        raise PolicyError(f"{name}={quote(value)} must be a function")


def _optional_duration(value: object, name: str) -> float | None:
    return None if value is None or value is UNLIMITED else parse_duration(value, name)
