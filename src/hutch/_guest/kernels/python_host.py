"""The functions that the host offers to this sandbox. Arguments and results are JSON."""

from __future__ import annotations

import builtins
import fcntl
import json
import os
import select
import stat
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIDE = 3


class HostError(Exception):
    """A function failed on the host, or the call was refused. `name` is the error's type there."""

    name = "HostError"

    def __reduce__(self) -> Any:
        return _error, (self.name, str(self))


def _error(name: str, message: str) -> HostError:
    """An error of a built-in type can also be caught as that type."""
    builtin = getattr(builtins, name, None)
    bases: tuple[type, ...] = (HostError,)
    if isinstance(builtin, type) and issubclass(builtin, Exception):
        bases += (builtin,)
    members = {"name": name, "__module__": __name__, "__str__": lambda _: message}
    try:
        error: HostError = type(name, bases, members)(message)
    except (TypeError, ValueError):  # it wants other arguments, or cannot be a class's name
        error = type("HostError", (HostError,), members)(message)
    return error


class _ProcessLock:
    """A lock that excludes other processes while any thread of this one holds it."""

    def __init__(self, byte: int) -> None:
        self._byte = byte
        self._holders = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                _lock_byte(self._byte, fcntl.LOCK_EX)
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                _lock_byte(self._byte, fcntl.LOCK_UN)


class _ExclusiveLock(_ProcessLock):
    """A lock that excludes other processes and other threads."""

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            _lock_byte(self._byte, fcntl.LOCK_EX)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        _lock_byte(self._byte, fcntl.LOCK_UN)
        self._lock.release()


def _lock_byte(byte: int, operation: int) -> None:
    try:
        fcntl.lockf(_SIDE, operation, 1, byte)
    except OSError:
        pass  # where a socket cannot be locked, only one process may call at a time


class _Link:
    """Every process of a command has the same socket, so they take turns. Threads need not."""

    def __init__(self, max_size: int, at_once: int) -> None:
        self.sending = _ExclusiveLock(0)
        self._turn = _ProcessLock(1)
        self._max_size = max_size
        self._slots = threading.Semaphore(at_once)
        self._reply_ready = threading.Condition()
        self._replies: dict[str, Any] = {}
        self._reader: str | None = None
        self._unread = bytearray()

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        call = os.urandom(8).hex()
        message = {"call": call, "name": name, "args": args, "kwargs": kwargs}
        line = f"\n{json.dumps(message, default=_from_numpy)}\n".encode()
        if len(line) > self._max_size:
            raise HostError(f"the arguments of {name} are over {self._max_size} bytes; send less")
        _check_socket()
        with self._slots, self._turn:
            try:
                self._replies[call] = None
                self._send(memoryview(line))
                reply = self._await_reply(call)
            finally:
                with self._reply_ready:
                    del self._replies[call]
                    if self._reader == call:
                        self._reader = None
                        self._reply_ready.notify_all()
        if "error" in reply:
            raise _error(reply["error"], reply["message"])
        return reply["value"]

    def _send(self, line: memoryview) -> None:
        with self.sending:
            while line:
                try:
                    line = line[os.write(_SIDE, line) :]
                except BlockingIOError:  # Node, run earlier by the same shell, leaves it so
                    select.select([], [_SIDE], [])

    def _await_reply(self, call: str) -> Any:
        """One waiting thread reads for all of them."""
        with self._reply_ready:
            self._reply_ready.wait_for(lambda: self._replies[call] or not self._reader)
            self._reader = self._reader or call
        while not self._replies[call]:
            self._read()
        return self._replies[call]

    def _read(self) -> None:
        select.select([_SIDE], [], [])
        data = os.read(_SIDE, 2**16)
        if not data:
            raise HostError("the command that started this process has ended")
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in filter(None, lines):
                self._deliver(line)

    def _deliver(self, line: bytearray) -> None:
        try:
            reply = json.loads(line)
            with self._reply_ready:
                if reply["call"] in self._replies:
                    self._replies[reply["call"]] = reply
                    self._reply_ready.notify_all()
        except (ValueError, TypeError, KeyError):
            pass  # part of a reply to a call that was interrupted


def _from_numpy(value: Any) -> Any:
    if type(value).__module__ != "numpy":
        raise TypeError(f"a host function takes JSON values, and not {type(value).__name__}")
    return value.tolist()


def _check_socket() -> None:
    """A socket that Python has made in its place is not inheritable."""
    try:
        if stat.S_ISSOCK(os.fstat(_SIDE).st_mode) and os.get_inheritable(_SIDE):
            return
    except OSError:
        pass
    raise HostError("this process cannot reach the host; start it with pass_fds=[3], or fork it")


def _offer(functions: dict[str, str], max_size: int, at_once: int) -> None:
    """The host adds a call of this to the end of the file."""
    public: Any = type(sys)(__name__, __doc__)

    def connect() -> None:
        public._link = _Link(max_size, at_once)
        public._hutch_sending = public._link.sending

    def make_stub(name: str) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            return public._link.call(name, args, kwargs)

        function.__name__ = function.__qualname__ = name
        function.__doc__ = functions[name]
        return function

    connect()
    os.register_at_fork(after_in_child=connect)
    vars(public).update({name: make_stub(name) for name in functions})
    vars(public).update(HostError=HostError, _error=_error, __file__=__file__, __spec__=__spec__)
    public._hutch_file, public._kept_alive = __file__, sys.modules[__name__]
    # A module of its own, so that a function may be named `select` or `filter`.
    sys.modules[__name__] = public
