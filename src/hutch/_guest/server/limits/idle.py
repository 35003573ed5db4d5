"""Skipping the polls of a sandbox in which nothing has run since the last one."""

from __future__ import annotations

import os
from time import monotonic, process_time

from hutch._guest.server.loop import poll_interval
from hutch._os import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch._guest.server.loop import Callback, Loop, Wait
    from hutch._os.processes import ProcessInfo

_MOST_THREADS = 128  # to look at more would hold up a poll
_PAUSE_PER_TRY = 200  # times what it took to find out whether every thread sleeps
# Some growth needs no thread: the kernel merges pages into huge ones, and allots blocks late.
_FASTEST_UNAIDED_FILL = 2**28  # bytes a second
_SHORTEST_SKIP, _LONGEST_SKIP = 1.0, 30.0
_NOT_COUNTED = b"0 0 0\n"
_LINE = 64


class IdleWatch:
    """Checks as often as the polls that it stands in for, so code that wakes gains no time.

    It reads how often each thread has been given a CPU. CPU time would not do: the kernel adds to
    it only at a tick or a switch. While none has run there can be no new thread or process either,
    unless the guest made it, and the guest does nothing unless a descriptor wakes it.
    """

    def __init__(self, loop: Loop, code_processes: Callable[[], list[ProcessInfo]]) -> None:
        self._loop = loop
        self._code_processes = code_processes
        self._counters: list[tuple[int, bytes]] = []
        """For each thread, its open `schedstat` and what that held. Empty unless all slept."""
        self._events = 0
        self._up_to_date: set[Callback] = set()
        self._skipping: dict[Callback, float] = {}
        """With how often each would be made."""
        self._skipped_until: dict[Callback, float] = {}
        self._checked = self._next_try = 0.0

    def skips(self, poll: Callback, room: float, usual_interval: float) -> bool:
        """Asked by a poll that is due, with `room` bytes to spare. If True, it is called again."""
        now = monotonic()
        if self._counters and not self._is_still():
            self._wake()
            self._loop.cancel(poll)
        if self._skipping.pop(poll, None):
            self._skipped_until[poll] = self._checked
        elif poll in self._up_to_date:
            self._skipping[poll] = poll_interval(room, usual_interval, growing=False)
            skip = min(max(room / _FASTEST_UNAIDED_FILL, _SHORTEST_SKIP), _LONGEST_SKIP)
            self._loop.call_later(skip, poll)
            self._loop.waiter, self._checked = self._check_until, now
            return True
        if not self._counters and now >= self._next_try:
            started = process_time()
            self._begin()
            self._next_try = monotonic() + _PAUSE_PER_TRY * (process_time() - started)
        if self._counters:
            self._up_to_date.add(poll)
        return False

    def skipped_until(self, poll: Callback) -> float:
        """When it was last certain that a skipped poll would have found nothing new."""
        return self._checked if poll in self._skipping else self._skipped_until.get(poll, 0.0)

    def close(self) -> None:
        self._loop.waiter = None
        self._up_to_date.clear()
        self._skipping.clear()
        while self._counters:
            os.close(self._counters.pop()[0])

    def _wake(self) -> None:
        """Go on as if each poll was made at the last check."""
        for poll, interval in self._skipping.items():
            self._skipped_until[poll] = self._checked
            self._loop.call_later(self._checked + interval - monotonic(), poll)
        self.close()

    def _begin(self) -> None:
        self._events = self._loop.events
        threads = self._threads()
        try:
            for thread in threads:
                fd = os.open(f"{thread}/schedstat", os.O_RDONLY)
                self._counters.append((fd, b""))
                self._counters[-1] = fd, os.pread(fd, _LINE, 0)
                # In this order, or it could wake in between and run on without another switch.
                if self._counters[-1][1] == _NOT_COUNTED or not processes.is_asleep(thread):
                    break
            else:
                if threads == self._threads():  # or one forked before it slept
                    return
        except OSError:
            pass  # it has ended, or this kernel has no such file
        self._wake()

    def _threads(self) -> list[str]:
        """Empty if there are too many, or a process has just gone."""
        found = self._code_processes()
        if sum(each.threads for each in found) > _MOST_THREADS:
            return []
        folders = [processes.thread_folders(each.identity[0]) for each in found]
        return [thread for each in folders for thread in each] if all(folders) else []

    def _is_still(self) -> bool:
        try:
            for fd, before in self._counters:
                if os.pread(fd, _LINE, 0) != before:
                    return False
        except OSError:
            return False  # it has ended
        return self._events == self._loop.events

    def _check_until(self, wait: Wait, due: float) -> None:
        interval = min(self._skipping.values(), default=_LONGEST_SKIP)
        now = monotonic()
        while self._is_still():
            self._checked = now
            if now >= due:
                return
            # Waking a CPU is most of the cost, and at round times all guests share that.
            if wait(1000 * min(interval - now % interval, due - now)):
                break
            now = monotonic()
        self._wake()
