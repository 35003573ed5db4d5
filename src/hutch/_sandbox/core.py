"""A sandbox's lifecycle: starting on first use, expiring, closing, and emitting events."""

from __future__ import annotations

import asyncio
import itertools
import os
import posixpath
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from hutch._backends import registry
from hutch._model.backend import Backend, Connection
from hutch._model.error_text import quote
from hutch._model.errors import HutchError, PolicyError, SandboxClosedError
from hutch._model.leases import Lease
from hutch._model.limits import UNLIMITED, Unlimited, parse_duration
from hutch._model.operations import Root
from hutch._model.optional_protocols import Freezable, optional
from hutch._runtime import event_loop, resource_errors
from hutch._runtime.event_loop import log
from hutch._sandbox import leases
from hutch._sandbox.event_hook import Hook
from hutch._sandbox.git_guard import guard_git, may_concern_git, record_mount_inodes
from hutch._sandbox.options import Setup, SetupOptions, StrPath, parse_setup
from hutch._sandbox.provision import provision

if TYPE_CHECKING:  # their classes are slow to make, and most runs have no hook
    from hutch._host_folders.git_guard.guard import GitGuard
    from hutch._model.events import Event, Reason, SandboxUsage
    from hutch._model.layers import Layers
    from hutch._sandbox.ports import PortForwarder

FUNCTIONS_AT_ONCE = 16

_LAST_USER_TIMEOUT = 2.0
_WHY_CLOSED = {
    "closed": "is closed",
    "ttl": "reached its ttl",
    "idle_timeout": "was idle for longer than its idle_timeout",
    "lost": "was lost",
    "released": "was released to its pool",
}


class SandboxOptions(SetupOptions, total=False):
    """The keywords of `Sandbox`. None means "not given"."""

    id: str | None
    metadata: Mapping[str, Any] | None
    ttl: float | Unlimited | None
    idle_timeout: float | Unlimited | None
    on_event: Callable[[Event], object] | None
    detach: bool | None
    snapshot: StrPath | None


_OWN = ("id", "metadata", "ttl", "idle_timeout", "on_event", "detach", "snapshot")
_KINDS = (
    ("id", str, "text"),
    ("metadata", Mapping, "a mapping"),
    ("detach", bool, "True or False"),
)


class Core:
    """Made on the caller's thread. All else happens on hutch's loop."""

    def __init__(self, setup: Setup, options: Mapping[str, Any]) -> None:
        if setup.spec.workspace is not None:
            from hutch._storage.workspaces import check_name

            check_name(setup.spec.workspace)
        self.setup = setup
        self.policy = setup.spec.policy
        self.workdir = setup.spec.workdir
        self.id: str = options.get("id") or os.urandom(6).hex()
        self.metadata: dict[str, Any] = dict(options.get("metadata") or {})
        self.hook = Hook(options["on_event"]) if options.get("on_event") is not None else None
        self.detached = bool(options.get("detach"))
        self.chosen: Backend | None = None
        self.backend: str | None = None
        self.enforced: frozenset[str] = frozenset()
        self.packages = setup.spec.packages
        self.layers: Layers | None = None
        self.may_have_more_packages = False
        self.attached = AsyncExitStack()
        """What the host runs for it, such as a proxy or an exposed port. That ends first."""
        self.exposed: dict[tuple[int, bool], PortForwarder] = {}
        self.command_ids = itertools.count(1)
        self.function_slots = asyncio.Semaphore(FUNCTIONS_AT_ONCE)
        self.interpreters: dict[tuple[str, str], Any] = {}
        self.on_end: Callable[[Core, Core | None], object] | None = None
        """Called once nothing of it runs any more, with the successor that `reset` made, if any."""
        self._options = {**options, "metadata": dict(self.metadata)}
        self._ttl = optional_duration(options.get("ttl"), "ttl")
        self._idle_timeout = optional_duration(options.get("idle_timeout"), "idle_timeout")
        with resource_errors.reporting_fd_exhaustion("load a backend"):
            self._candidates = registry.candidates(setup.backend)
        self._pid = os.getpid()
        self._connection: Connection | None = None
        self._git_guard: GitGuard | None = None
        self._starting = asyncio.Lock()
        self._timers: dict[Reason, asyncio.TimerHandle] = {}
        self._external_waits: dict[asyncio.Timeout, asyncio.Future[None]] = {}
        self._reason: Reason | None = None
        self._begun = False
        self._uses = 0
        self._busy = 0
        self._became_idle: asyncio.Future[None] | None = None
        self._teardown: asyncio.Task[None] | None = None
        self._finisher: asyncio.Task[None] | None = None

    @classmethod
    def lasting(cls, options: Mapping[str, Any], also_known: tuple[str, ...] = ()) -> Core:
        for name, kind, what in _KINDS:
            if not isinstance(options.get(name), kind | None):
                raise PolicyError(f"{name}={quote(options[name])} must be {what}")
        check_callback(options.get("on_event"), "on_event")
        shared = {name: value for name, value in options.items() if name not in _OWN}
        setup = parse_setup(shared, (*_OWN, *also_known), single_use=False)
        if options.get("snapshot") is not None:
            from hutch._sandbox.files.snapshots import with_snapshot

            setup = with_snapshot(setup, options["snapshot"])
        return cls(setup, options)

    def sibling(self, setup: Setup | None = None, **changes: Any) -> Core:
        """Another with the same options, not yet started."""
        return Core(setup or self.setup._replace(backend=self._candidates), self._options | changes)

    @property
    def closed(self) -> bool:
        lost = self._connection is not None and not self._connection.alive
        return lost or self._reason is not None or self.belongs_to_parent

    @property
    def busy(self) -> bool:
        return self._busy > 0

    @property
    def shares_files(self) -> bool:
        """Whether it has files that its caller may use as soon as it is closed."""
        spec = self.setup.spec
        return bool(spec.workspace or spec.project or spec.policy.write)

    @property
    def belongs_to_parent(self) -> bool:
        return os.getpid() != self._pid

    @asynccontextmanager
    async def use(
        self, *, as_activity: bool = True, writes: bool = True
    ) -> AsyncIterator[Connection]:
        """The connection, opened if need be. The sandbox is not idle until the block ends.

        Without `writes`, the block changes no file, or calls `disarm_git` itself.
        """
        self._raise_if_closed()
        writes = writes and as_activity
        as_activity = as_activity or not self._begun
        if as_activity:
            self.mark_busy()
        try:
            with resource_errors.reporting_fd_exhaustion("use a sandbox"):
                self._uses += self._begun  # or else `_begin` counts it
                yield (self._begun and self._connection) or await self._begin()
        except SandboxClosedError:
            self._raise_if_closed()  # its error gives the reason
            raise
        finally:
            if self._connection and not self._connection.alive:
                self.expire("lost")
            if as_activity:
                self.unmark_busy()
            if writes:
                await self.disarm_git()

    @asynccontextmanager
    async def change(
        self, below: Root, paths: list[str], *, moved: bool = False
    ) -> AsyncIterator[Connection]:
        """`use`, for a block that changes only `paths`. Unless they are `moved`, it may add some.

        They start at `below`, which starts at the workspace.
        """

        async def concerns_git() -> bool:
            if not self._git_guard:
                return False
            whole = [posixpath.join(self.workdir, *below, path) for path in paths]
            return await may_concern_git(self._git_guard, connection, whole, moved=moved)

        async with self.use(writes=False) as connection:
            did_before, must_search = moved and await concerns_git(), True
            try:
                yield connection
                must_search = did_before or await concerns_git()
            except OSError:  # as for a missing file: too common to cost a search
                must_search = did_before or await concerns_git()
                raise
            finally:
                if must_search:
                    await self.disarm_git()

    @asynccontextmanager
    async def while_open(self) -> AsyncIterator[None]:
        """Cancel the block when the sandbox ends, if what it waits for is outside."""
        self._raise_if_closed()
        work = asyncio.timeout(None)
        self._external_waits[work] = event_loop.loop().create_future()
        try:
            async with work:
                yield
        except TimeoutError:
            self._raise_if_closed()
            raise
        finally:
            self._external_waits.pop(work).set_result(None)

    async def disarm_git(self) -> list[str]:
        """Returns what was set aside. A single run does this at its close, which comes at once."""
        if not self._git_guard or self.setup.spec.single_use:
            return []
        return await event_loop.in_thread(self._git_guard.disarm)

    def mark_busy(self) -> None:
        """It is not idle until `unmark_busy`."""
        self._busy += 1
        self._cancel_timer("idle_timeout")

    def unmark_busy(self) -> None:
        self._busy -= 1
        if self._begun and not self._busy:
            self._set_timer("idle_timeout", self._idle_timeout)
        if self._became_idle and not self._busy:
            event_loop.settle(self._became_idle, None)

    async def prepare(self) -> Connection:
        """Open and seed it. Its timers and its events begin only with its first use."""
        async with self._starting:
            self._raise_if_closed()
            if self._connection:
                return self._connection
            backend, self.enforced = await registry.select(self._candidates, self.setup.spec)
            clocks, emit = (self._ttl, self._idle_timeout), self.emit if self.hook else None
            lease = Lease(self.id, self.metadata, *clocks, self.detached, emit)
            async with AsyncExitStack() as undo:
                self._git_guard = await guard_git(backend, self.setup.spec)
                undo.push_async_callback(self._close_git_guard)
                connection = await leases.open_sandbox(backend, self.setup.spec, lease)
                undo.push_async_callback(connection.close)
                undo.push_async_callback(self._end_attached)
                self.chosen, self.workdir = backend, connection.workdir
                if self._git_guard and not self.setup.spec.single_use:
                    await record_mount_inodes(self._git_guard, connection)
                await provision(self, connection)
                self._raise_if_closed()
                undo.pop_all()
            self._connection, self.backend = connection, backend.name
            return connection

    async def start(self) -> None:
        """Start now, rather than on first use."""
        try:
            async with self.use():
                pass
        except asyncio.CancelledError:
            await self.undo_start()
            raise

    async def undo_start(self, _: None = None) -> None:
        """A start was interrupted. If nothing else has used it, it is again not yet started."""
        if self._uses != 1 or self.busy or self.closed:
            return
        assert self._connection
        connection, self._connection, self.backend = self._connection, None, None
        self._begun, self._uses = False, 0
        self._cancel_timers()
        async with self._starting:
            await self._end_attached()
            await self._close_connection(connection)
        await self.emit("SandboxClosed", reason="closed")

    async def is_responsive(self) -> bool:
        """Whether a prepared sandbox is still there. `closed` may be out of date."""
        if self._connection and not self.closed:
            with suppress(HutchError, OSError):
                await self._connection.stat((self.workdir,), ".", follow=False)
        return not self.closed

    async def usage(self) -> SandboxUsage:
        """Return what the sandbox is using now. Asking does not put off `idle_timeout`."""
        from hutch._model.events import SandboxUsage

        async with self.use(as_activity=False) as connection:
            now = await connection.measure()
        return SandboxUsage(now.cpu_time, now.memory, now.peak_memory, now.disk, now.processes)

    async def close(self) -> None:
        """End the sandbox and all that runs in it. Closing it again does nothing."""
        if self.belongs_to_parent:
            return
        is_first = self._teardown is None
        teardown = self._teardown or self._end("closed")
        try:
            await event_loop.within(None, teardown)
        except asyncio.CancelledError:
            if is_first:
                self._finisher = event_loop.background(self._finish_in_background())
            if self.shares_files:
                await event_loop.within(None, teardown)
            raise
        if is_first:
            await self._emit_closed()
        teardown.result()

    def expire(self, reason: Reason, successor: Core | None = None) -> None:
        """Close it in the background."""
        if self._teardown is None:
            self._end(reason, successor)
            self._finisher = event_loop.background(self._finish_in_background())

    def reset(self) -> None:
        """Close it to its user, and give `on_end` the same sandbox as it was at the start.

        That one has a core of its own, so no handle on this one reaches it. If anything goes
        wrong, there is none.
        """
        self.expire("released", self.sibling())

    async def ended(self) -> None:
        """Wait for what `expire` or `reset` began."""
        if ending := self._finisher or self._teardown:
            await event_loop.within(None, ending)

    async def emit(self, kind: str, **details: Any) -> None:
        """`kind` names a class of `_model.events`."""
        if self.hook:
            await self.hook.emit(kind, sandbox_id=self.id, **details)

    def _raise_if_closed(self) -> None:
        if self.belongs_to_parent:
            raise SandboxClosedError("this sandbox belongs to the parent process; start a new one")
        if self._reason:
            why = _WHY_CLOSED[self._reason]
            raise SandboxClosedError(f"sandbox {quote(self.id)} {why}; start a new one") from None

    async def _begin(self) -> Connection:
        connection = await self.prepare()
        self._uses += 1
        if not self._begun:
            self._begun = True
            self._set_timer("ttl", self._ttl)
            log.debug("sandbox %r started on %s", self.id, self.backend)
            await self.emit("SandboxCreated", backend=self.backend)
        return connection

    def _set_timer(self, reason: Reason, seconds: float | None) -> None:
        if seconds is not None and self._reason is None and not self.detached:  # see Lease
            self._timers[reason] = event_loop.loop().call_later(seconds, self.expire, reason)
            self._share_expiry()

    def _cancel_timer(self, reason: Reason) -> None:
        if timer := self._timers.pop(reason, None):
            timer.cancel()
            self._share_expiry()

    def _share_expiry(self) -> None:
        """So that the code stops on time even if this process is stalled."""
        if self._reason is None and (freezer := optional(self._connection, Freezable)):
            soonest = min((timer.when() for timer in self._timers.values()), default=None)
            freezer.freeze_after(soonest and soonest - event_loop.loop().time())

    def _cancel_timers(self) -> None:
        for reason in list(self._timers):
            self._cancel_timer(reason)

    def _end(self, reason: Reason, successor: Core | None = None) -> asyncio.Task[None]:
        """The teardown belongs to no caller, so that none can interrupt it."""
        self._reason = "lost" if self.closed else reason
        self._cancel_timers()
        for work in self._external_waits:
            work.reschedule(0)
        self._teardown = event_loop.background(self._tear_down(successor))
        return self._teardown

    async def _tear_down(self, successor: Core | None) -> None:
        try:
            await asyncio.gather(*self._external_waits.values())
            async with self._starting:  # a start that is under way sees the reason and backs out
                connection = self._connection
            await self._end_attached()
            if connection and successor and await self._transfer_to(connection, successor):
                if self._git_guard:
                    await event_loop.in_thread(self._git_guard.disarm)
                successor._connection, self._connection = connection, None
                successor._git_guard, self._git_guard = self._git_guard, None
            elif connection:
                await self._close_connection(connection)
        finally:
            if self.on_end:
                self.on_end(self, successor if successor and successor._connection else None)

    async def _close_connection(self, connection: Connection) -> None:
        try:
            await connection.close()
        finally:
            await self._close_git_guard()

    async def _close_git_guard(self) -> None:
        guard, self._git_guard = self._git_guard, None
        if guard:
            await event_loop.uninterrupted(event_loop.in_thread(guard.close))

    async def _end_attached(self) -> None:
        try:
            await self.attached.aclose()
        except Exception as error:  # which must not keep the sandbox itself from ending
            event_loop.log_failure(error, "sandbox %r did not end cleanly", self.id)

    async def _transfer_to(self, connection: Connection, successor: Core) -> bool:
        if self.may_have_more_packages:  # the next user must not see them
            return False
        successor.chosen, successor.backend, successor.enforced = (
            self.chosen,
            self.backend,
            self.enforced,
        )
        successor.workdir, successor.layers = self.workdir, self.layers
        try:
            if self.busy:
                # A call that is under way holds the connection, and could reach the next user.
                self._became_idle = asyncio.get_running_loop().create_future()
                await connection.reset()
                if not await event_loop.within(_LAST_USER_TIMEOUT, self._became_idle):
                    return False
            await connection.reset()
            await provision(successor, connection, reused=True)
        except Exception as error:
            await successor._end_attached()
            event_loop.log_failure(error, "sandbox %r could not be reset, and is replaced", self.id)
            return False
        return True

    async def _finish_in_background(self) -> None:
        assert self._teardown
        await event_loop.within(None, self._teardown)
        if error := self._teardown.exception():
            event_loop.log_failure(error, "sandbox %r did not end cleanly", self.id)
        await self._emit_closed()

    async def _emit_closed(self) -> None:
        if self._begun:
            log.debug("sandbox %r ended: %s", self.id, self._reason)
            await self.emit("SandboxClosed", reason=self._reason)


def check_callback(value: object, name: str) -> None:
    if value is not None and not callable(value):
        raise PolicyError(f"{name}={quote(value)} must be a function")


def optional_duration(value: object, name: str) -> float | None:
    return None if value is None or value is UNLIMITED else parse_duration(value, name)
