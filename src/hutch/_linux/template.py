"""The template: a started interpreter that forks each sandbox's guest.

It gets no data about a sandbox, only the socket that becomes the fork's channel.
"""

from __future__ import annotations

import os

from hutch._guest import libc, pages, warm
from hutch._guest.c_modules import _signal, _socket
from hutch._guest.inheritance import discard_streams, forbid_core_dumps
from hutch._linux import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn, Protocol

    from hutch._guest.wire import Message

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
    settings, _ = messages.receive(caller)
    pages.note_regions()
    try:
        hooks = make_hooks(settings)
    except OSError as error:
        messages.send(caller, {"unavailable": str(error), "errno": error.errno})
        os._exit(1)
    warm.try_if_untested(startup_modules)
    try:
        warm.prepare(startup_modules, settings["preload"])
    except BaseException as error:
        messages.send(caller, {"preload": f"{type(error).__name__}: {error}"[:1000]})
        os._exit(1)
    hooks.after_preload()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # the kernel reaps the guests
    messages.send(caller, {"cold": warm.why_cold})
    while True:
        try:
            _, channels = messages.receive(caller)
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
        plan, trees = messages.receive(channel)
        try:
            guest = hooks.confine(channel, plan, trees)
        except OSError as error:
            failure = {"error": error.strerror, "path": error.filename, "errno": error.errno}
            messages.send(channel, failure)
            os._exit(1)
        own_pidfd = libc.pidfd_open(os.getpid())
        messages.send(channel, {}, [own_pidfd])
        os.close(own_pidfd)
    except Exception:
        os._exit(1)
    guest.serve()
