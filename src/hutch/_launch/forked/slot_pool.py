"""Slots between runs: each is renewed, and then waits for another run of the same owner's."""

import asyncio
import os
from collections import deque
from collections.abc import Hashable

from hutch._client.connection import GuestConnection, Renew
from hutch._launch.forked.template_client import Template
from hutch._runtime import event_loop
from hutch._runtime.process_state import PerProcess

Renewal = asyncio.Task[GuestConnection | None]
"""Its result is None if the slot was not clean, and has been destroyed."""

_IDLE_TIMEOUT = 30.0
_MOST_KEPT = 64 + 2 * (os.cpu_count() or 1)  # each connection to a server needs its own
_WAITS_BEFORE_GROWING = 4
_ENOUGH_RENEWING = 2


class Owner:
    """One tenant's runs with one policy and one set of packages, on one template."""

    def __init__(self, template: Template, key: Hashable) -> None:
        self.template, self._key = template, key
        self.slots: deque[Renewal] = deque()
        self.runs = 0
        self._waits = 0

    def take(self) -> Renewal | None:
        """The slot that has waited longest. None if a new one would serve better."""
        self.runs += 1
        if not self.slots:
            return None
        self._waits = 0 if self.slots[0].done() else self._waits + 1
        if self._waits > _WAITS_BEFORE_GROWING and len(self.slots) <= _ENOUGH_RENEWING:
            self._waits = 0
            return None  # one more lets the renewals overlap with the runs
        del _pool.value.kept[self.slots[0]]
        return self.slots.popleft()

    def keep(self, renew: Renew) -> Renewal:
        pool = _pool.value
        renewal = event_loop.background(renew)
        owner = pool.owners.setdefault(self._key, self)  # a sweep during the run forgets this one
        owner.slots.append(renewal)
        pool.kept[renewal] = owner, pool.sweeps
        if len(pool.kept) > _MOST_KEPT:
            pool.drop(next(iter(pool.kept)))
        pool.schedule_sweep()
        return renewal


class _Pool:
    def __init__(self) -> None:
        self.owners: dict[Hashable, Owner] = {}
        self.kept: dict[Renewal, tuple[Owner, int]] = {}
        """Oldest first, each with the number of sweeps that there had been."""
        self.sweeps = 0
        self._timer: asyncio.TimerHandle | None = None

    def drop(self, renewal: Renewal) -> None:
        owner, _ = self.kept.pop(renewal)
        owner.slots.remove(renewal)
        discard(renewal)

    def schedule_sweep(self) -> None:
        self._timer = self._timer or event_loop.loop().call_later(_IDLE_TIMEOUT / 2, self._sweep)

    def _sweep(self) -> None:
        for renewal in [each for each, (_, sweeps) in self.kept.items() if sweeps < self.sweeps]:
            self.drop(renewal)
        self.sweeps += 1
        self.owners = {key: owner for key, owner in self.owners.items() if owner.slots}
        self._timer = None
        if self.kept:
            self.schedule_sweep()


_pool = PerProcess(_Pool)


def owner_of(template: Template, key: Hashable) -> Owner:
    pool = _pool.value
    if (owner := pool.owners.get(key)) is None:
        owner = pool.owners[key] = Owner(template, key)
        pool.schedule_sweep()
    return owner


def discard(renewal: Renewal) -> None:
    async def close() -> None:
        if connection := await renewal:
            await connection.close()

    event_loop.background(close())


def count(template: Template) -> int:
    """How many of its slots are kept."""
    slots = (each for each, (owner, _) in _pool.value.kept.items() if owner.template is template)
    return sum(not each.done() or bool((kept := each.result()) and kept.alive) for each in slots)
