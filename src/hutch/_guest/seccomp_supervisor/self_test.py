"""A self-test of the kernel features that the supervisor needs, run before any sandbox starts.

Landlock's version does not tell: distributions add Landlock to kernels whose seccomp is older.
"""

from __future__ import annotations

import errno
import os
import select

from hutch._c_modules import _socket
from hutch._guest.confine import verify
from hutch._guest.seccomp_supervisor.seccomp_notify import PausedCall, install_with_listener
from hutch._os import libc
from hutch._wire import control

_CAUSES = {
    errno.EINVAL: "seccomp lacks the notifications of Linux 5.19",
    errno.EBUSY: "another program already answers this process's system calls",
    errno.EACCES: "a process may not read its child's memory; see kernel.yama.ptrace_scope",
}


def probe_notifications(program: bytes) -> None:
    """Answer one paused call of a child's. Raises `OSError` if any step is refused."""
    ours, theirs = _socket.socketpair()
    child = os.fork()
    if child == 0:
        try:
            ours.close()
            _make_paused_call(theirs, program)
        finally:
            os._exit(0)
    theirs.close()
    try:
        _answer_paused_call(ours)
    except EOFError:
        raise OSError("a process is killed when it uses seccomp") from None
    except OSError as error:
        if error.errno not in _CAUSES:
            raise
        raise OSError(_CAUSES[error.errno]) from None
    finally:
        ours.close()
        os.waitpid(child, 0)


def _make_paused_call(parent: _socket.socket, program: bytes) -> None:
    try:
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
        listener = install_with_listener(program)
        verify.require_own_filter()
    except OSError as error:
        control.send(parent, control.failure(error))
        return
    control.send(parent, {"type": "ready"}, [listener])
    os.close(listener)  # so that the call ends if the parent closes its copy
    os.utime("/hutch-self-test")


def _answer_paused_call(child: _socket.socket) -> None:
    reply, listeners = control.receive(child)
    if reply["type"] == "failure":
        raise OSError(reply["errno"], reply["strerror"])
    (listener,) = listeners
    try:
        if listener not in select.select([listener, child.fileno()], [], [])[0]:
            raise EOFError
        call = PausedCall(listener)
        call.path(1)
        call.finish_with_descriptor(listener, 0)
    finally:
        os.close(listener)
