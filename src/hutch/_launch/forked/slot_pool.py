"""Slots between runs: each is renewed, and then waits for another run of the same owner's."""

import asyncio
import os
import resource
from collections import deque
from collections.abc import Hashable
from itertools import islice

from hutch._client.connection import GuestConnection, Renew
from hutch._launch.forked.template_client import Template
from hutch._runtime import event_loop
from hutch._runtime.process_state import PerProcess

Renewal = asyncio.Task[GuestConnection | None]
"""Its result is None if the slot was not clean, and has been destroyed."""

LONGEST_WAIT = 0.5
"""For a renewal, which the earlier code can make slow, as by leaving many files."""

_IDLE_TIMEOUT = 30.0
_MOST_KEPT = 64 + 2 * (os.cpu_count() or 1)  # each connection to a server needs its own
_OPEN_FILES_PER_SLOT = 8  # each takes two, so three quarters are left for the caller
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
        """None if a new slot would serve better. Those that a burst left over are left to idle."""
        self.runs += 1
        if not self.slots:
            return None
        earlier = islice(reversed(self.slots), _ENOUGH_RENEWING, None)
        renewal = next((each for each in earlier if each.done()), self.slots[0])
        self._waits = 0 if renewal.done() else self._waits + 1
        if self._waits > _WAITS_BEFORE_GROWING and len(self.slots) <= _ENOUGH_RENEWING:
            self._waits = 0
            return None  # one more lets the renewals overlap with the runs
        del _pool.value.kept[renewal]
        self.slots.remove(renewal)
        return renewal

    def keep(self, renew: Renew) -> Renewal:
        pool = _pool.value
        renewal = event_loop.background(renew)
        owner = pool.owners.setdefault(self._key, self)  # a sweep during the run forgets this one
        owner.slots.append(renewal)
        pool.kept[renewal] = owner, pool.sweeps
        most_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(pool.kept) > min(_MOST_KEPT, max(most_open_files // _OPEN_FILES_PER_SLOT, 1)):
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

    def drop(self, renewal: Renewal) -> asyncio.Task[None]:
        owner, _ = self.kept.pop(renewal)
        owner.slots.remove(renewal)
        return discard(renewal)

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


def ready(renewal: Renewal) -> GuestConnection | None:
    """Of one that is done. A failure to destroy the slot is for its last run to report."""
    connection = None if renewal.exception() else renewal.result()
    return connection if connection and connection.alive else None


def discard(renewal: Renewal) -> asyncio.Task[None]:
    async def close() -> None:
        await event_loop.within(None, renewal)
        if connection := ready(renewal):
            await connection.close()

    return event_loop.background(close())


def discard_unusable() -> None:
    """A template that has been replaced ends only once it has no sandbox."""
    pool = _pool.value
    for renewal in [each for each, (owner, _) in pool.kept.items() if not owner.template.usable]:
        pool.drop(renewal)


async def destroy_all() -> bool:
    """To make room for a sandbox that could not start. False if none was kept."""
    if closings := [_pool.value.drop(each) for each in list(_pool.value.kept)]:
        await asyncio.wait(closings, timeout=LONGEST_WAIT)
    return bool(closings)


def count(template: Template) -> int:
    """How many of its slots are kept."""
    slots = (each for each, (owner, _) in _pool.value.kept.items() if owner.template is template)
    return sum(not each.done() or bool(ready(each)) for each in slots)
