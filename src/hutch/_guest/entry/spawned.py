"""The guest as an interpreter started for one sandbox, with its channel on standard input."""

from __future__ import annotations

import os
import time

from hutch._c_modules import _signal, _socket
from hutch._guest.confine.inherited_state import discard_streams, forbid_core_dumps
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits import socket_buffers
from hutch._guest.server.limits.shared_user import SharedUserWatchdog
from hutch._guest.warm import warm_start
from hutch._os import orphans, processes
from hutch._wire import control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import NoReturn

    from hutch._wire.control_messages import ControlMessage, SpawnedStart

_EXIT_POLL_INTERVAL = 0.001
_END_SIGNALS = {_signal.SIGCHLD, _signal.SIGTERM}


def main(startup_modules: set[str]) -> NoReturn:
    serve(startup_modules, _shared_user_guest)


def _shared_user_guest(channel: _socket.socket, start: SpawnedStart) -> Guest:
    """A guest that has neither a PID namespace nor a user to itself."""
    _fork_cleanup_parent(channel)
    orphans.adopt()
    socket_buffers.open_interface()
    return Guest(channel, start["settings"], SharedUserWatchdog)


def serve(
    startup_modules: set[str], make_guest: Callable[[_socket.socket, SpawnedStart], Guest]
) -> NoReturn:
    channel = _socket.socket(fileno=os.dup(0))
    start = control.handshake_or_exit(channel, channel)
    if start["type"] != "spawned":
        raise control.unexpected(start)
    start_guest(
        channel, lambda: make_guest(channel, start), start["env"], startup_modules, start["preload"]
    )


def start_guest(
    link: control.Link,
    make_guest: Callable[[], Guest],
    env: dict[str, str],
    startup_modules: set[str],
    preload: Sequence[str],
) -> NoReturn:
    """`make_guest` confines this process, or raises `OSError`."""
    try:
        _reset_inherited_state(env)
        guest = make_guest()
        discard_streams()
    except OSError as error:
        _fail(link, control.failure(error))
    try:
        warm_start.prepare(startup_modules, [*preload])
    except BaseException as error:
        _fail(link, control.preload_failure(error))
    control.send(link, {"type": "ready"})
    guest.serve()


def _fail(link: control.Link, why: ControlMessage) -> NoReturn:
    try:
        os.set_blocking(link if isinstance(link, int) else link.fileno(), True)
        control.send(link, why)
        control.await_hangup(link)
    finally:
        os._exit(1)


def _reset_inherited_state(env: dict[str, str]) -> None:
    """Undo what a process inherits, and what the program that started this one has added."""
    for name in os.environ.keys() - env.keys():
        os.unsetenv(name)
    os.umask(0o022)
    for number in _signal.valid_signals() - {_signal.SIGPIPE, _signal.SIGXFSZ}:  # as Python has
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    forbid_core_dumps()


def _fork_cleanup_parent(channel: _socket.socket) -> None:
    """Returns in the child. The parent stays, to kill the orphans of a killed or stopped guest."""
    orphans.adopt()
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
    _signal.signal(_signal.SIGCHLD, lambda *_: None)  # some systems drop one that has no handler
    guest = os.fork()
    if guest == 0:
        return
    channel.close()
    discard_streams()
    while _signal.sigwait(_END_SIGNALS) == _signal.SIGCHLD:
        if os.waitpid(guest, os.WNOHANG | os.WUNTRACED)[0]:
            break
    try:
        while True:
            processes.signal_all()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(_EXIT_POLL_INTERVAL)
    except ChildProcessError:
        while processes.has_orphans():
            processes.signal_all()
            time.sleep(_EXIT_POLL_INTERVAL)
        os._exit(0)
