"""What a pool holds, and who gets a sandbox next. All but the constructors runs on hutch's loop.

A sandbox is starting, ready, in use or ending, and counts toward `size` until nothing of it runs.
"""

import asyncio
import copy
import os
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass

from hutch._model.backend import Connection
from hutch._model.errors import BackendError, PoolTimeoutError, SandboxClosedError
from hutch._model.optional_protocols import Prestarts, optional
from hutch._runtime import event_loop
from hutch._sandbox.exec.plan import base_command, plan_program
from hutch._sandbox.exec.programs import program_from_text
from hutch._sandbox.lifecycle.core import Core

_STARTS_AHEAD = 2  # at a time, so that filling a large pool does not slow those in use
_FIRST_BACKOFF = 0.1
_MAX_BACKOFF = 30.0


@dataclass(frozen=True)
class PoolStats:
    """A pool's figures now, and from `started` on its totals.

    Attributes:
        size: The most sandboxes that it holds.
        ready: Sandboxes waiting for a user.
        starting: Sandboxes on their way.
        in_use: Sandboxes that somebody holds.
        keyed: Sandboxes that belong to a key, held or not.
        waiting: Callers waiting for a sandbox.
        started: Sandboxes that it has started.
        reused: Times that a sandbox was reset for another user.
        failures: Starts that failed.
        acquired: Times that a caller got a sandbox.
        timeouts: Times that a caller's wait timed out.
    """

    size: int
    ready: int
    starting: int
    in_use: int
    keyed: int
    waiting: int
    started: int
    reused: int
    failures: int
    acquired: int
    timeouts: int


@dataclass(eq=False)
class Checkout:
    """A sandbox that is assigned to one user or key."""

    core: Core
    key: Hashable
    holders: int = 0
    handed_out: bool = False
    """Whether any caller got as far as having a handle."""


@dataclass(eq=False)
class Acquisition:
    """One call of `acquire`, until its `release`."""

    pool: "PoolCore"
    key: Hashable
    checkout: Checkout | None = None
    answer: asyncio.Future[None] | None = None
    over: bool = False


class PoolCore:
    def __init__(self, model: Core, size: int, reuse: bool) -> None:
        self.size = size
        self.closed = False
        self.was_used = False
        self._model = model
        self._idle_timeout = model.setup.idle_timeout
        self._reuse = reuse
        self._pid = os.getpid()
        self._all: set[Core] = set()
        self._starting: set[Core] = set()
        self._ready: deque[Core] = deque()
        self._in_use: dict[Core, Checkout] = {}
        self._keyed: dict[Hashable, Checkout] = {}
        self._queue: deque[Acquisition] = deque()
        self._totals: Counter[str] = Counter()
        self._in_demand = False
        self._idle_timer: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None
        self._backoff = 0.0
        self._retry_timer: asyncio.TimerHandle | None = None

    @property
    def belongs_to_parent(self) -> bool:
        return os.getpid() != self._pid

    def sibling(self) -> "PoolCore":
        """An empty one with the same options."""
        other = PoolCore(self._model, self.size, self._reuse)
        other.closed = self.closed
        return other

    async def start(self) -> None:
        self._raise_if_closed()
        self._record_demand()
        self._advance()

    async def stats(self) -> PoolStats:
        self._advance()
        totals = ("started", "reused", "failures", "acquired", "timeouts")
        return PoolStats(
            size=self.size,
            ready=len(self._ready),
            starting=len(self._starting),
            in_use=sum(each.holders > 0 for each in self._in_use.values()),
            keyed=len(self._keyed),
            waiting=len(self._queue),
            **{name: self._totals[name] for name in totals},
        )

    async def acquire(self, acquisition: Acquisition, timeout: float | None) -> None:
        """Assign a live sandbox. If this raises, the caller must call `cancel_or_release`."""
        clock = asyncio.get_running_loop().time
        deadline = None if timeout is None else clock() + timeout
        join_queue = self._queue.append
        while not acquisition.over:
            self._raise_if_closed()
            self._record_demand()
            acquisition.answer = asyncio.get_running_loop().create_future()
            if (checkout := self._keyed.get(acquisition.key)) and not checkout.core.closed:
                self._grant(acquisition, checkout)
            else:
                join_queue(acquisition)
                self._advance()
            if not await event_loop.within(deadline and deadline - clock(), acquisition.answer):
                raise self._time_out(acquisition, timeout)
            acquisition.answer.result()
            if (checkout := acquisition.checkout) and await checkout.core.is_responsive():
                await checkout.core.start()
                self._totals["acquired"] += 1
                return
            self._check_in(acquisition, corrupted=True)
            join_queue = self._queue.appendleft  # it has queued once already

    async def release(self, acquisition: Acquisition, corrupted: bool) -> None:
        checkout = acquisition.checkout
        self.cancel_or_release(acquisition, corrupted)
        if checkout:
            await checkout.core.ended()

    def cancel_or_release(self, acquisition: Acquisition, corrupted: bool) -> None:
        """End an acquisition, however far it got. May be called again."""
        acquisition.over = True
        if acquisition.answer and not acquisition.answer.done():
            self._queue.remove(acquisition)
            acquisition.answer.set_result(None)
        elif acquisition.answer:
            acquisition.answer.exception()  # an interrupted caller has not asked for it
        self._check_in(acquisition, corrupted)

    async def close(self) -> None:
        self.closed = True
        for timer in filter(None, (self._idle_timer, self._retry_timer)):
            timer.cancel()
        while self._queue:
            self._refuse(self._queue.popleft(), _closed())
        self._ready.clear()
        while cores := list(self._all):  # again, for one that was being reset
            for core in cores:
                core.expire("closed")
            for core in cores:
                await core.ended()

    def _advance(self) -> None:
        """Serve waiting callers in order, and start sandboxes as size and demand allow."""
        if self.closed:
            return
        for core in [core for core in self._ready if core.closed]:
            self._ready.remove(core)
            self._back_off()
            core.expire("lost")
        for core in self._in_use:
            if core.closed:
                core.expire("lost")
        while self._queue and self._ready:
            self._serve(self._queue.popleft(), self._ready.popleft())
        # A failure ends one caller's wait, so starts for callers need no pause between them.
        ahead = _STARTS_AHEAD if self._in_demand and not self._retry_timer else 0
        while len(self._all) < self.size and len(self._starting) < max(len(self._queue), ahead):
            core = self._model.sibling()
            self._track(core)
            self._starting.add(core)
            event_loop.background(self._prepare(core))

    def _serve(self, acquisition: Acquisition, core: Core) -> None:
        checkout = self._in_use[core] = Checkout(core, acquisition.key)
        self._grant(acquisition, checkout)
        if acquisition.key is not None:
            self._keyed[acquisition.key] = checkout
            for other in [other for other in self._queue if other.key == acquisition.key]:
                self._queue.remove(other)
                self._grant(other, checkout)

    def _grant(self, acquisition: Acquisition, checkout: Checkout) -> None:
        assert acquisition.answer
        checkout.holders += 1
        checkout.core.lifetime.mark_busy()
        acquisition.checkout = checkout
        acquisition.answer.set_result(None)

    def _refuse(self, acquisition: Acquisition, error: Exception) -> None:
        assert acquisition.answer
        acquisition.answer.set_exception(error)

    def _check_in(self, acquisition: Acquisition, corrupted: bool) -> None:
        checkout, acquisition.checkout = acquisition.checkout, None
        if checkout is None:
            return
        checkout.holders -= 1
        checkout.core.lifetime.unmark_busy()
        self._record_demand()
        if corrupted:
            checkout.core.expire("released")
        elif checkout.key is None and self._reuse:
            checkout.core.reset()
        elif checkout.key is None or not (checkout.holders or checkout.handed_out):
            checkout.core.expire("released")

    def _time_out(self, acquisition: Acquisition, timeout: float | None) -> Exception:
        self.cancel_or_release(acquisition, corrupted=False)
        if self._failure and len(self._in_use) < self.size:
            return copy.copy(self._failure)
        self._totals["timeouts"] += 1
        kept = sum(not each.holders for each in self._keyed.values())
        return PoolTimeoutError(
            f"no sandbox came free in {timeout:g} s ({len(self._in_use) - kept} in use, {kept} "
            f"kept for their keys, {len(self._starting)} starting); release one, or raise "
            f"size={self.size} or timeout"
        )

    def _track(self, core: Core) -> None:
        core.on_end = self._on_end
        self._all.add(core)

    async def _prepare(self, core: Core) -> None:
        try:
            await _prestart_python(core, await core.prepare())
            if core.closed:
                raise BackendError("a sandbox ended as it started; run `hutch doctor`")
        except Exception as error:
            core.expire("closed")
            if not self.closed:
                self._record_failure(error)
        else:
            self._totals["started"] += 1
            self._failure = None
            self._add_ready(core)
        self._starting.remove(core)
        self._advance()

    def _add_ready(self, core: Core) -> None:
        if not self.closed and (self._in_demand or self._queue):
            self._ready.append(core)
        else:
            core.expire("closed")

    def _on_end(self, core: Core, successor: Core | None) -> None:
        self._all.remove(core)
        if (checkout := self._in_use.pop(core, None)) and self._keyed.get(checkout.key) is checkout:
            del self._keyed[checkout.key]
        if checkout and checkout.handed_out:
            self._backoff = 0.0  # sandboxes are working again
        if successor:
            self._totals["reused"] += 1
            self._track(successor)
            self._add_ready(successor)
        self._advance()

    def _record_failure(self, error: Exception) -> None:
        self._totals["failures"] += 1
        self._failure = error
        self._back_off()
        if self._queue:
            self._refuse(self._queue.popleft(), error)
        else:
            event_loop.log_failure(error, "a pool could not start a sandbox")

    def _back_off(self) -> None:
        if self._retry_timer is None:
            self._backoff = min(max(2 * self._backoff, _FIRST_BACKOFF), _MAX_BACKOFF)
            self._retry_timer = event_loop.loop().call_later(self._backoff, self._resume)

    def _resume(self) -> None:
        self._retry_timer = None
        self._advance()

    def _record_demand(self) -> None:
        self.was_used = self._in_demand = True
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_timeout is not None and not self.closed:
            self._idle_timer = event_loop.loop().call_later(self._idle_timeout, self._on_idle)

    def _on_idle(self) -> None:
        self._in_demand = False
        while self._ready:
            self._ready.pop().expire("idle_timeout")

    def _raise_if_closed(self) -> None:
        if self.closed:
            raise _closed()


def _closed() -> SandboxClosedError:
    return SandboxClosedError("this pool is closed; make a new one")


async def _prestart_python(core: Core, connection: Connection) -> None:
    """Let a backend that can start an interpreter ahead of the first `run` do so."""
    if (prestarter := optional(connection, Prestarts)) and not core.setup.functions:
        base, program = base_command(core.policy, core.workdir), program_from_text("", "python", ())
        await prestarter.expect(plan_program(base, program, connection.tmpdir).run)
