"""The broker: the one helper that keeps the caller's rights and the host's view of the files.

    caller ── broker ── template ── guest ── the code

It starts the template, and does what a sandbox needs done outside. When the caller exits, it ends
every sandbox and removes what they used.
"""

from __future__ import annotations

import os
import select

from hutch._c_modules import _signal, _socket
from hutch._os import libc, locked_dirs
from hutch._wire import control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn, Protocol

    from hutch._wire.control_messages import BrokerStart, ControlMessage

    class BrokerHooks(Protocol):
        """The backend-specific part of a broker."""

        def start_template(self) -> int:
            """Returns its process id."""

        def handle_request(
            self, request: ControlMessage, received: list[int], opened: list[int]
        ) -> None:
            """Descriptors that are added to `opened` go to the caller."""

        def end_all(self) -> None:
            """Returns once the template and every sandbox's processes have gone."""


TEMPLATE_FD = 3
BROKER_FD = 4


def serve(make_hooks: Callable[[BrokerStart], BrokerHooks]) -> NoReturn:
    _leave_callers_session()
    libc.closerange(BROKER_FD + 1, 2**31 - 1)
    os.set_inheritable(BROKER_FD, False)
    os.chdir("/")
    os.umask(0o022)
    caller = _socket.socket(fileno=BROKER_FD)
    hooks = None
    cgroups: list[str] = []
    folders: list[str] = []
    try:
        start, _ = control.handshake(caller, caller)  # its descriptors are locks, and stay open
        if start["type"] != "broker":
            raise control.unexpected(start)
        cgroups, folders = start["cgroups"], start["folders"]
        hooks = make_hooks(start)
        _serve_requests(caller, hooks, start["owner"], folders)
    except (EOFError, ConnectionError):
        pass
    except OSError as error:
        report_failure(error)
    finally:
        if hooks:
            hooks.end_all()
        for cgroup in cgroups:
            locked_dirs.remove_cgroups_once_empty(cgroup)
        for folder in folders:
            locked_dirs.remove_tree(folder)
    os._exit(0)


def _leave_callers_session() -> None:
    """Neither the caller's terminal nor its signal settings may reach a sandbox."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_IGN)  # discards a Ctrl-C that came in the meantime
        if number != _signal.SIGPIPE:
            _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def report_failure(error: OSError) -> None:
    control.send(_socket.socket(fileno=TEMPLATE_FD), control.failure(error))


def _serve_requests(
    caller: _socket.socket, hooks: BrokerHooks, owner: int, folders: list[str]
) -> None:
    watched = select.poll()
    # The owner's socket could live on in a process that it forked, so watch the owner itself too.
    for fd in (caller.fileno(), libc.pidfd_open(owner), libc.pidfd_open(hooks.start_template())):
        watched.register(fd, select.POLLIN)
    os.close(TEMPLATE_FD)
    while [fd for fd, _ in watched.poll()] == [caller.fileno()]:
        request, received = control.receive(caller)
        opened: list[int] = []
        try:
            if request["type"] == "remove_at_exit":
                folders.append(request["folder"])
            else:
                hooks.handle_request(request, received, opened)
            control.send(caller, {"type": "done"}, opened)
        except OSError as error:
            control.send(caller, control.failure(error))
        for fd in (*received, *opened):
            os.close(fd)
