"""What a pool holds, and who gets a sandbox next. All but the constructors runs on hutch's loop.

A sandbox is starting, ready, lent or ending, and counts toward `size` until nothing of it runs.
"""

import asyncio
import copy
import os
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass

from hutch._backends import reactor
from hutch._backends.interface import Connection
from hutch._model.errors import BackendError, PoolTimeoutError, SandboxClosedError
from hutch._sandbox import programs
from hutch._sandbox.core import Core

_STARTS_AHEAD = 2  # at a time, so that filling a large pool does not slow those at work
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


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
        timeouts: Times that a caller gave up waiting.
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
class Tenancy:
    """One user's time in a sandbox."""

    core: Core
    key: Hashable
    holders: int = 0
    moved_in: bool = False
    """Whether any caller got as far as having a handle."""


@dataclass(eq=False)
class Loan:
    """One call of `acquire`, until its `release`."""

    pool: "PoolCore"
    key: Hashable
    tenancy: Tenancy | None = None
    answer: asyncio.Future[None] | None = None
    over: bool = False


class PoolCore:
    def __init__(self, model: Core, size: int, idle_timeout: float | None, reuse: bool) -> None:
        self.size = size
        self.closed = False
        self.was_used = False
        self._model = model
        self._idle_timeout = idle_timeout
        self._reuse = reuse
        self._pid = os.getpid()
        self._all: set[Core] = set()
        self._starting: set[Core] = set()
        self._ready: deque[Core] = deque()
        self._lent: dict[Core, Tenancy] = {}
        self._keyed: dict[Hashable, Tenancy] = {}
        self._queue: deque[Loan] = deque()
        self._totals: Counter[str] = Counter()
        self._in_demand = False
        self._lull: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None
        self._pause = 0.0
        self._resumption: asyncio.TimerHandle | None = None

    @property
    def belongs_to_parent(self) -> bool:
        return os.getpid() != self._pid

    def sibling(self) -> "PoolCore":
        """An empty one with the same options."""
        other = PoolCore(self._model, self.size, self._idle_timeout, self._reuse)
        other.closed = self.closed
        return other

    async def start(self) -> None:
        self._refuse_if_closed()
        self._note_demand()
        self._advance()

    async def stats(self) -> PoolStats:
        self._advance()
        totals = ("started", "reused", "failures", "acquired", "timeouts")
        return PoolStats(
            size=self.size,
            ready=len(self._ready),
            starting=len(self._starting),
            in_use=sum(each.holders > 0 for each in self._lent.values()),
            keyed=len(self._keyed),
            waiting=len(self._queue),
            **{name: self._totals[name] for name in totals},
        )

    async def lend(self, loan: Loan, timeout: float | None) -> None:
        """Give `loan` a live sandbox. If this raises, the caller must `give_back` the loan."""
        clock = asyncio.get_running_loop().time
        deadline = None if timeout is None else clock() + timeout
        join_queue = self._queue.append
        while not loan.over:
            self._refuse_if_closed()
            self._note_demand()
            loan.answer = asyncio.get_running_loop().create_future()
            if (tenancy := self._keyed.get(loan.key)) and not tenancy.core.closed:
                self._admit(loan, tenancy)
            else:
                join_queue(loan)
                self._advance()
            if not await reactor.within(deadline and deadline - clock(), loan.answer):
                raise self._give_up(loan, timeout)
            loan.answer.result()
            if (tenancy := loan.tenancy) and await tenancy.core.answers():
                await tenancy.core.start()
                self._totals["acquired"] += 1
                return
            self._leave(loan, corrupted=True)
            join_queue = self._queue.appendleft  # it has had its wait

    async def release(self, loan: Loan, corrupted: bool) -> None:
        tenancy = loan.tenancy
        self.give_back(loan, corrupted)
        if tenancy:
            await tenancy.core.ended()

    def give_back(self, loan: Loan, corrupted: bool) -> None:
        """End a loan, however far it got. May be called again."""
        loan.over = True
        if loan.answer and not loan.answer.done():
            self._queue.remove(loan)
            loan.answer.set_result(None)
        elif loan.answer:
            loan.answer.exception()  # an interrupted caller has not asked for it
        self._leave(loan, corrupted)

    async def close(self) -> None:
        self.closed = True
        for timer in filter(None, (self._lull, self._resumption)):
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
        """Serve those who wait, in order, and start what there is room and demand for."""
        if self.closed:
            return
        for core in [core for core in self._ready if core.closed]:
            self._ready.remove(core)
            self._back_off()
            core.expire("lost")
        for core in self._lent:
            if core.closed:
                core.expire("lost")
        while self._queue and self._ready:
            self._serve(self._queue.popleft(), self._ready.popleft())
        # A failure ends one caller's wait, so starts for callers need no pause between them.
        ahead = _STARTS_AHEAD if self._in_demand and not self._resumption else 0
        while len(self._all) < self.size and len(self._starting) < max(len(self._queue), ahead):
            core = self._model.sibling()
            self._adopt(core)
            self._starting.add(core)
            reactor.background(self._prepare(core))

    def _serve(self, loan: Loan, core: Core) -> None:
        tenancy = self._lent[core] = Tenancy(core, loan.key)
        self._admit(loan, tenancy)
        if loan.key is not None:
            self._keyed[loan.key] = tenancy
            for other in [other for other in self._queue if other.key == loan.key]:
                self._queue.remove(other)
                self._admit(other, tenancy)

    def _admit(self, loan: Loan, tenancy: Tenancy) -> None:
        assert loan.answer
        tenancy.holders += 1
        tenancy.core.hold()
        loan.tenancy = tenancy
        loan.answer.set_result(None)

    def _refuse(self, loan: Loan, error: Exception) -> None:
        assert loan.answer
        loan.answer.set_exception(error)

    def _leave(self, loan: Loan, corrupted: bool) -> None:
        tenancy, loan.tenancy = loan.tenancy, None
        if tenancy is None:
            return
        tenancy.holders -= 1
        tenancy.core.let_go()
        self._note_demand()
        if corrupted:
            tenancy.core.expire("released")
        elif tenancy.key is None and self._reuse:
            tenancy.core.reset()
        elif tenancy.key is None or not (tenancy.holders or tenancy.moved_in):
            tenancy.core.expire("released")

    def _give_up(self, loan: Loan, timeout: float | None) -> Exception:
        self.give_back(loan, corrupted=False)
        if self._failure and len(self._lent) < self.size:
            return copy.copy(self._failure)
        self._totals["timeouts"] += 1
        kept = sum(not each.holders for each in self._keyed.values())
        return PoolTimeoutError(
            f"no sandbox came free in {timeout:g} s ({len(self._lent) - kept} in use, {kept} kept "
            f"for their keys, {len(self._starting)} starting); release one, or raise "
            f"size={self.size} or timeout"
        )

    def _adopt(self, core: Core) -> None:
        core.on_end = self._on_end
        self._all.add(core)

    async def _prepare(self, core: Core) -> None:
        try:
            await _expect_python(core, await core.prepare())
            if core.closed:
                raise BackendError("a sandbox ended as it started; run `hutch doctor`")
        except Exception as error:
            core.expire("closed")
            if not self.closed:
                self._note_failure(error)
        else:
            self._totals["started"] += 1
            self._failure = None
            self._shelve(core)
        self._starting.remove(core)
        self._advance()

    def _shelve(self, core: Core) -> None:
        if not self.closed and (self._in_demand or self._queue):
            self._ready.append(core)
        else:
            core.expire("closed")

    def _on_end(self, core: Core, heir: Core | None) -> None:
        self._all.remove(core)
        if (tenancy := self._lent.pop(core, None)) and self._keyed.get(tenancy.key) is tenancy:
            del self._keyed[tenancy.key]
        if tenancy and tenancy.moved_in:
            self._pause = 0.0  # sandboxes are working again
        if heir:
            self._totals["reused"] += 1
            self._adopt(heir)
            self._shelve(heir)
        self._advance()

    def _note_failure(self, error: Exception) -> None:
        self._totals["failures"] += 1
        self._failure = error
        self._back_off()
        if self._queue:
            self._refuse(self._queue.popleft(), error)
        else:
            reactor.log_failure(error, "a pool could not start a sandbox")

    def _back_off(self) -> None:
        if self._resumption is None:
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._resumption = reactor.loop().call_later(self._pause, self._resume)

    def _resume(self) -> None:
        self._resumption = None
        self._advance()

    def _note_demand(self) -> None:
        self.was_used = self._in_demand = True
        if self._lull:
            self._lull.cancel()
        if self._idle_timeout is not None and not self.closed:
            self._lull = reactor.loop().call_later(self._idle_timeout, self._rest)

    def _rest(self) -> None:
        self._in_demand = False
        while self._ready:
            self._ready.pop().expire("idle_timeout")

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise _closed()


def _closed() -> SandboxClosedError:
    return SandboxClosedError("this pool is closed; make a new one")


async def _expect_python(core: Core, connection: Connection) -> None:
    """Let a backend that can start an interpreter ahead of the first `run` do so."""
    if (expect := getattr(connection, "expect", None)) and not core.setup.functions:
        base = programs.base_command(core.policy, connection.workdir, None)
        program = programs.program_from_text("", "python", None)
        steps = programs.steps_for_program(base, program, connection.tmpdir, in_workspace=False)
        await expect(steps.run)
