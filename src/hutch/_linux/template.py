"""The template: a started interpreter that forks each sandbox's first process.

It is told nothing about a sandbox. All that it receives is the socket on which the fork will be.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource

from hutch._guest import libc, pages, warm
from hutch._guest.server import Guest
from hutch._linux import messages, mounts, namespaces, root
from hutch._linux.confine import confine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._guest.wire import Message

_CALLER_FD = 3


def main(startup_modules: set[str]) -> NoReturn:
    _silence()
    _forbid_core_dumps()
    caller = _socket.socket(fileno=_CALLER_FD)
    os.set_inheritable(_CALLER_FD, False)
    settings, _ = messages.receive(caller)
    pages.note_regions()
    try:
        _preload(startup_modules, settings)
    except BaseException as error:
        messages.send(caller, {"preload": f"{type(error).__name__}: {error}"})
        os._exit(1)
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # the kernel reaps the guests
    messages.send(caller, {})
    while True:
        try:
            _, channels = messages.receive(caller)
        except EOFError:
            os._exit(0)
        for channel in channels:  # none if this process has run out of descriptors
            if _fork_into_pid_namespace(own_pids) == 0:
                os.close(own_pids)
                os.close(caller.detach())
                _become_guest(_socket.socket(fileno=channel), settings["view"])
            os.close(channel)


def _silence() -> None:
    """The streams began as pipes only so that Python sets them up as the code will need them."""
    null = os.open("/dev/null", os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    os.close(null)


def _forbid_core_dumps() -> None:
    # One byte, not none: that is the only limit at which the kernel starts no core handler.
    limit = min(1, resource.getrlimit(resource.RLIMIT_CORE)[1] % 2**64)
    resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))


def _preload(startup_modules: set[str], settings: Message) -> None:
    """Modules may write caches as they load. Those are gone before the first fork."""
    scratch = settings["scratch"] if settings["preload"] else []
    for folder in scratch:
        root.cover(folder, settings["view"])
    warm.prepare(startup_modules, settings["preload"])
    for folder in scratch:
        mounts.detach(folder)


def _fork_into_pid_namespace(own_pids: int) -> int | None:
    pid = None
    try:
        namespaces.unshare(namespaces.PID)
        pid = os.fork()
    except OSError:
        pass  # the caller sees the channel close
    if pid != 0:
        namespaces.enter(own_pids, namespaces.PID)
    return pid


def _become_guest(channel: _socket.socket, view: Message) -> NoReturn:
    try:
        plan, trees = messages.receive(channel)
        try:
            confine(plan, trees, view)
            guest = Guest(channel, plan["guest"])
        except OSError as error:
            failure = {"error": error.strerror, "path": error.filename, "errno": error.errno}
            messages.send(channel, failure)
            os._exit(1)
        itself = libc.pidfd_open(os.getpid())
        messages.send(channel, {}, [itself])
        os.close(itself)
    except Exception:
        os._exit(1)
    guest.serve()
