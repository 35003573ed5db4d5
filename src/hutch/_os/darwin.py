"""Tracking the sandbox's processes on macOS, which reparents every orphan to launchd."""

from __future__ import annotations

import os
from select import POLLIN, POLLOUT, select
from time import monotonic

from hutch._os import libproc

_LAUNCHD = 1
_SESSION_CACHE_TTL = 5.0  # any longer, and an unrelated process could have reused the id


class ProcessTree:
    """One process's descendants, with each orphan under the child that it descends from.

    An orphan is identified by its original parent, or else by its session. One that loses both
    between two polls is missed, unless `confined`: a profile lets the guest signal only its own.
    """

    def __init__(self, head: libproc.BsdInfo, confined: bool) -> None:
        self._head = head
        self._confined = confined
        self._branches: dict[int, libproc.BsdInfo] = {}
        """By serial: the head's child that each is below."""
        self._last_found: set[int] = set()
        self._sessions: dict[int, libproc.BsdInfo] = {}
        self._last_poll = 0.0
        self._started: set[int] = set()

    def mark_started(self, serial: int) -> None:
        """That child of the head has left standby and runs a command."""
        self._started = (self._started & self._last_found) | {serial}

    def members(self) -> dict[int, libproc.BsdInfo]:
        if monotonic() - self._last_poll > _SESSION_CACHE_TTL:
            self._sessions = {}
        seen = (libproc.bsd_info(pid) for pid in libproc.all_pids())
        younger = [each for each in seen if each and each.serial > self._head.serial]
        found: dict[int, libproc.BsdInfo] = {}
        sessions = {}
        for each in sorted(younger, key=lambda each: each.serial):  # so parents come first
            if branch := self._branch_of(each, found):
                found[each.pid] = each
                self._branches[each.serial] = branch
                # A command's process may be just about to lead a session.
                sessions[each.pid] = self._sessions[each.pid] = branch
                if each.session in self._sessions:
                    sessions[each.session] = self._sessions[each.session]
        for each in found.values():
            if each.parent not in found:
                branch = self._branches[each.serial]
                is_alive = branch.pid in found and found[branch.pid].serial == branch.serial
                each.parent = branch.pid if is_alive and branch.pid != each.pid else self._head.pid
        serials = {each.serial for each in found.values()}
        # One that has only just ended may have left a child that is yet to be seen.
        self._branches = {serial: self._branches[serial] for serial in serials | self._last_found}
        self._sessions, self._last_found, self._last_poll = sessions, serials, monotonic()
        return found

    def _branch_of(
        self, each: libproc.BsdInfo, older: dict[int, libproc.BsdInfo]
    ) -> libproc.BsdInfo | None:
        if each.parent_serial == self._head.serial:
            return each
        branch = (
            self._branches.get(each.serial)
            or self._branches.get(each.parent_serial)
            or self._sessions.get(each.session)
        )
        if branch or not self._confined or not _can_signal(each.pid):
            return branch
        started = [other for other in older.values() if other.serial in self._started]
        return started[-1] if started else each  # the latest command is the likeliest


_tree: ProcessTree | None = None


def process_tree() -> ProcessTree:
    global _tree
    if _tree is None:
        own = libproc.bsd_info(os.getpid())
        if own is None:
            raise OSError("macOS does not let the guest inspect its own process")
        _tree = ProcessTree(own, _SIGNALS_CONFINED)
    return _tree


def _signals_are_confined() -> bool:
    """A false positive would kill the user's other programs, so check in two ways."""
    parent = os.getppid()
    refused = parent != _LAUNCHD and not _can_signal(parent) and os.getppid() == parent
    return refused and libproc.is_sandboxed(os.getpid())


def _can_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


# Now, before any fork, while the parent is still the caller.
_SIGNALS_CONFINED = _signals_are_confined()


class Poll:
    """`select.poll` on select(), since macOS's poll() does not work on terminals."""

    def __init__(self) -> None:
        self._wanted: dict[int, int] = {}

    def register(self, fd: int, events: int) -> None:
        self._wanted[fd] = events

    def unregister(self, fd: int) -> None:
        del self._wanted[fd]

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        readable, writable, _ = select(
            [fd for fd, events in self._wanted.items() if events & POLLIN],
            [fd for fd, events in self._wanted.items() if events & POLLOUT],
            [],
            None if milliseconds is None else milliseconds / 1000,
        )
        return [(fd, POLLIN) for fd in readable] + [(fd, POLLOUT) for fd in writable]
