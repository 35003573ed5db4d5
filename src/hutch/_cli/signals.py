"""Handling SIGINT, SIGTERM and SIGHUP in the CLI."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hutch._cli import streams
from hutch._model.backend import Process
from hutch._runtime import event_loop

GRACE = 10  # seconds, as `docker stop` gives
_SAME_KEYSTROKE = 0.1  # `timeout` and other parents signal both their child and its group


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def end(number: int, _: object) -> None:
    raise Signalled(number)


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


class Forwarder:
    """Within its block, forwards those signals to the code, which gets `GRACE` to exit.

    It raises `Signalled` after that, on a second Ctrl-C, or if there is no code yet. The main
    thread raises, so that it also interrupts a blocked write.
    """

    def __init__(self) -> None:
        self._process: Process | None = None
        self._first: tuple[int, float] | None = None
        """The first signal, and when it came."""
        self._forwarded: set[int] = set()
        self._aborted = False
        self._message: str | None = None
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Forwarder":
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            # nohup and a script's background jobs ignore some.
            handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
            self._undo.enter_context(handling(handled, self._on_signal))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        if self._message and streams.is_writable(2):
            streams.say(self._message)

    def attach(self, process: Process, _: object) -> None:
        self._process = process

    def _on_signal(self, number: int, _: object) -> None:
        self._first = self._first or (number, time.monotonic())
        if number == signal.SIGINT and time.monotonic() > self._first[1] + _SAME_KEYSTROKE:
            raise self._abort(None)
        if self._aborted or number in self._forwarded:
            return
        if not self._process:
            raise self._abort(None)
        if not self._forwarded:
            self._undo.enter_context(handling([signal.SIGALRM], self._on_deadline))
            self._undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, GRACE)
        self._forwarded.add(number)
        event_loop.call_soon(self._process.signal, number)

    def _on_deadline(self, *_: object) -> None:
        assert self._first
        if not self._aborted:
            name = signal.Signals(self._first[0]).name
            raise self._abort(f"{GRACE:g} s after {name}, what was left of the code was killed")

    def _abort(self, message: str | None) -> Signalled:
        assert self._first
        self._aborted, self._message = True, message
        return Signalled(self._first[0])
