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

    from hutch._wire.control_messages import ControlMessage, TemplateStart

    class FirstProcess(Protocol):
        def serve(self) -> NoReturn: ...

    class TemplateHooks(Protocol):
        """The backend-specific part of a template. It is made before the preload."""

        def after_preload(self) -> None: ...

        def fork(self, *, for_slot: bool) -> int: ...

        def confine(
            self, channel: _socket.socket, start: ControlMessage, trees: list[int]
        ) -> FirstProcess: ...


_CALLER_FD = 3


def serve(
    startup_modules: set[str], make_hooks: Callable[[TemplateStart], TemplateHooks]
) -> NoReturn:
    discard_streams()  # they were pipes only so that Python would set them up as the code needs
    forbid_core_dumps()
    caller = _socket.socket(fileno=_CALLER_FD)
    os.set_inheritable(_CALLER_FD, False)
    start = control.handshake_or_exit(caller, caller)
    if start["type"] != "native_template" and start["type"] != "landlock_template":
        raise control.unexpected(start)
    prefault.record_regions()
    try:
        hooks = make_hooks(start)
    except OSError as error:
        control.send(caller, control.failure(error))
        os._exit(1)
    warm_start.self_test_if_untested(startup_modules)
    try:
        warm_start.prepare(
            startup_modules, [*start["preload"]], with_ready_modules=start["ready_modules"]
        )
    except BaseException as error:
        control.send(caller, control.preload_failure(error))
        os._exit(1)
    hooks.after_preload()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # the kernel reaps the guests
    control.send(caller, {"type": "template_ready", "why_cold": warm_start.why_cold})
    while True:
        try:
            request, channels = control.receive(caller)
        except EOFError:
            os._exit(0)
        if request["type"] != "fork" and request["type"] != "fork_slot":
            raise control.unexpected(request)
        for channel in channels:  # none if this process has run out of descriptors
            try:
                is_guest = hooks.fork(for_slot=request["type"] == "fork_slot") == 0
            except OSError:
                is_guest = False  # the caller sees the channel close
            if is_guest:
                os.close(caller.detach())
                _become_guest(_socket.socket(fileno=channel), hooks)
            os.close(channel)


def _become_guest(channel: _socket.socket, hooks: TemplateHooks) -> NoReturn:
    try:
        start, trees = control.receive(channel)
        try:
            guest = hooks.confine(channel, start, trees)
        except OSError as error:
            control.send(channel, control.failure(error))
            os._exit(1)
        own_pidfd = libc.pidfd_open(os.getpid())
        control.send(channel, {"type": "ready"}, [own_pidfd])
        os.close(own_pidfd)
    except Exception:
        os._exit(1)
    guest.serve()
