"""Telling the sandbox's processes from the rest on macOS, which gives every orphan to launchd."""

from __future__ import annotations

import os
from select import POLLIN, POLLOUT, select
from time import monotonic

from hutch._guest import libproc

_LAUNCHD = 1
_SESSION_MEMORY = 5.0  # any longer, and the id could have been given to a stranger


class Family:
    """All below one process, with each orphan under the child of it that the orphan came from.

    An orphan is known by the parent that it was born of, or else by its session. One that has shed
    both between two looks is lost, unless `fenced`: a profile lets the guest signal only its own.
    """

    def __init__(self, head: libproc.Kin, fenced: bool) -> None:
        self._head = head
        self._fenced = fenced
        self._branches: dict[int, libproc.Kin] = {}  # by serial: the head's child that it is below
        self._last_found: set[int] = set()
        self._sessions: dict[int, libproc.Kin] = {}
        self._last_look = 0.0
        self._at_work: set[int] = set()

    def note_start(self, serial: int) -> None:
        """That child of the head no longer only stands by."""
        self._at_work = (self._at_work & self._last_found) | {serial}

    def members(self) -> dict[int, libproc.Kin]:
        if monotonic() - self._last_look > _SESSION_MEMORY:
            self._sessions = {}
        seen = (libproc.kin(pid) for pid in libproc.all_pids())
        younger = [each for each in seen if each and each.serial > self._head.serial]
        found: dict[int, libproc.Kin] = {}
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
                lives = branch.pid in found and found[branch.pid].serial == branch.serial
                each.parent = branch.pid if lives and branch.pid != each.pid else self._head.pid
        serials = {each.serial for each in found.values()}
        # One that has only just ended may have left a child that is yet to be seen.
        self._branches = {serial: self._branches[serial] for serial in serials | self._last_found}
        self._sessions, self._last_found, self._last_look = sessions, serials, monotonic()
        return found

    def _branch_of(self, each: libproc.Kin, older: dict[int, libproc.Kin]) -> libproc.Kin | None:
        if each.born_of == self._head.serial:
            return each
        branch = (
            self._branches.get(each.serial)
            or self._branches.get(each.born_of)
            or self._sessions.get(each.session)
        )
        if branch or not self._fenced or not _can_signal(each.pid):
            return branch
        at_work = [other for other in older.values() if other.serial in self._at_work]
        return at_work[-1] if at_work else each  # the latest command is the likeliest


_family: Family | None = None


def family() -> Family:
    global _family
    if _family is None:
        own = libproc.kin(os.getpid())
        if own is None:
            raise OSError("macOS does not let the guest look at its own process")
        _family = Family(own, _FENCED)
    return _family


def _is_fenced() -> bool:
    """A wrong yes would have the guest end the user's other programs, so ask in two ways."""
    parent = os.getppid()
    refused = parent != _LAUNCHD and not _can_signal(parent) and os.getppid() == parent
    return refused and libproc.is_sandboxed(os.getpid())


def _can_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


_FENCED = _is_fenced()  # now, before any fork, while the parent is still the caller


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
