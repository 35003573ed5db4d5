"""The template: a started interpreter that forks each sandbox's guest.

It gets no data about a sandbox, only the socket that becomes the fork's channel.
"""

from __future__ import annotations

import os

from hutch._c_modules import _signal, _socket
from hutch._guest.confine.inherited_state import discard_streams, forbid_core_dumps
from hutch._guest.warm import prefault, warm_start
from hutch._os import libc
from hutch._wire import control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn, Protocol

    from hutch._wire.framing import Message

    class FirstProcess(Protocol):
        def serve(self) -> NoReturn: ...

    class TemplateHooks(Protocol):
        """The backend-specific part of a template, built from the settings before the preload."""

        def after_preload(self) -> None: ...

        def fork(self) -> int: ...

        def confine(
            self, channel: _socket.socket, plan: Message, trees: list[int]
        ) -> FirstProcess: ...


_CALLER_FD = 3


def serve(startup_modules: set[str], make_hooks: Callable[[Message], TemplateHooks]) -> NoReturn:
    discard_streams()  # they were pipes only so that Python would set them up as the code needs
    forbid_core_dumps()
    caller = _socket.socket(fileno=_CALLER_FD)
    os.set_inheritable(_CALLER_FD, False)
    settings, _ = control.receive(caller)
    prefault.record_regions()
    try:
        hooks = make_hooks(settings)
    except OSError as error:
        control.send(caller, {"unavailable": str(error), "errno": error.errno})
        os._exit(1)
    warm_start.self_test_if_untested(startup_modules)
    try:
        warm_start.prepare(startup_modules, settings["preload"])
    except BaseException as error:
        control.send(caller, {"preload": f"{type(error).__name__}: {error}"[:1000]})
        os._exit(1)
    hooks.after_preload()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # the kernel reaps the guests
    control.send(caller, {"cold": warm_start.why_cold})
    while True:
        try:
            _, channels = control.receive(caller)
        except EOFError:
            os._exit(0)
        for channel in channels:  # none if this process has run out of descriptors
            try:
                is_guest = hooks.fork() == 0
            except OSError:
                is_guest = False  # the caller sees the channel close
            if is_guest:
                os.close(caller.detach())
                _become_guest(_socket.socket(fileno=channel), hooks)
            os.close(channel)


def _become_guest(channel: _socket.socket, hooks: TemplateHooks) -> NoReturn:
    try:
        plan, trees = control.receive(channel)
        try:
            guest = hooks.confine(channel, plan, trees)
        except OSError as error:
            failure = {"error": error.strerror, "path": error.filename, "errno": error.errno}
            control.send(channel, failure)
            os._exit(1)
        own_pidfd = libc.pidfd_open(os.getpid())
        control.send(channel, {}, [own_pidfd])
        os.close(own_pidfd)
    except Exception:
        os._exit(1)
    guest.serve()
