"""The guest's event loop: descriptors and timers, in one thread."""

from __future__ import annotations

from select import POLLIN, POLLOUT
from time import monotonic

from hutch._os.libc import DARWIN

if DARWIN:
    from hutch._os.darwin import Poll as poll
else:
    from select import poll  # type: ignore[assignment]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Callback = Callable[[], object]
    Wait = Callable[[float], object]  # for so many milliseconds; true if a descriptor is ready

_LONGEST_WAIT = 86_400.0  # poll() counts milliseconds in an int
_FASTEST_FILL = 2**32  # bytes a second, of memory or of a disk
_SHORTEST_POLL, _SHORTEST_IDLE_POLL = 0.002, 0.01


def could_fill(room: float, seconds: float) -> bool:
    return seconds * _FASTEST_FILL >= room


def poll_interval(room: float, longest: float, *, growing: bool) -> float:
    """How long a limit with this many bytes to spare can go between two polls."""
    shortest = _SHORTEST_POLL if growing else _SHORTEST_IDLE_POLL
    return min(max(room / _FASTEST_FILL, shortest), longest)


class Loop:
    """Built on poll(), which leaves no kernel object for a forked child to share."""

    def __init__(self) -> None:
        self._poll = poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: dict[Callback, float] = {}
        self.events = 0
        """How often a descriptor has been ready."""
        self.waiter: Callable[[Wait, float], None] | None = None
        """Does the waiting, until the given time at most, for checks too frequent for a timer."""

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._writers, fd, callback)

    def call_later(self, delay: float, callback: Callback) -> None:
        """Run `callback` once, unless it is already due sooner."""
        when = monotonic() + delay
        self._timers[callback] = min(when, self._timers.get(callback, when))

    def cancel(self, callback: Callback) -> None:
        self._timers.pop(callback, None)

    def run_once(self) -> None:
        """Wait until something is ready or due, and run it."""
        if self.waiter:
            self.waiter(self._poll.poll, min(self._timers.values(), default=float("inf")))
        wait = None
        if self._timers:
            wait = 1000 * min(max(min(self._timers.values()) - monotonic(), 0), _LONGEST_WAIT)
        for fd, events in self._poll.poll(wait):
            self.events += 1
            if events & ~POLLOUT and fd in self._readers:
                self._readers[fd]()
            if events & ~POLLIN and fd in self._writers:
                self._writers[fd]()
        if self._timers:
            now = monotonic()
            for callback in [callback for callback, when in self._timers.items() if when <= now]:
                if self._timers.pop(callback, None) is not None:
                    callback()

    def _watch(self, callbacks: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        if callback is not None:
            callbacks[fd] = callback
        elif callbacks.pop(fd, None) is None:
            return
        events = POLLIN * (fd in self._readers) | POLLOUT * (fd in self._writers)
        if events:
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)
