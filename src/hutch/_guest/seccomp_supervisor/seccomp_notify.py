"""Seccomp user notifications: system calls that are paused until another process responds."""

from __future__ import annotations

import errno
import os
from struct import Struct, pack

from hutch._os import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_SECCOMP = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
_SET_MODE_FILTER = 1
_NEW_LISTENER, _WAIT_KILLABLE = 1 << 3, 1 << 5
_RECEIVE, _SEND, _IS_WAITING, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_CONTINUE = 1
_AT_NUMBER, _AS_RESULT = 1, 2
_NOTIFICATION = Struct("QIIiIQ6Q")
_PATH_MAX = 4096

_seccomp = libc.function("seccomp", 3, _SECCOMP, symbol="syscall")
_ioctl = libc.function("ioctl", 3)


def install_with_listener(program: bytes) -> int:
    """Install a filter, and return the descriptor on which its paused calls arrive."""
    return _seccomp(_SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, libc.describe_filter(program))


class PausedCall:
    """One paused call. Its caller's other threads can change its memory at any moment.

    So `proceed` is safe only if the decision rested on registers, or the kernel will check again.
    """

    def __init__(self, listener: int) -> None:
        buffer = libc.buffer(_NOTIFICATION.size)
        _ioctl(listener, _RECEIVE, buffer)
        self._listener = listener
        self._id, self.thread, _, self.number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        self.arguments: Sequence[int] = arguments

    def integer(self, index: int) -> int:
        """An argument as the kernel reads an `int`."""
        return (self.arguments[index] + 2**31) % 2**32 - 2**31

    def read(self, index: int, size: int) -> bytes:
        """Up to `size` bytes from where an argument points."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[index])
        except (OSError, OverflowError):
            raise OSError(errno.EFAULT, "") from None
        finally:
            os.close(memory)

    def path(self, index: int) -> bytes:
        path, end, _ = self.read(index, _PATH_MAX).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "")
        return path

    def is_waiting(self) -> bool:
        try:
            _ioctl(self._listener, _IS_WAITING, pack("Q", self._id))
        except OSError:
            return False
        return True

    def proceed(self) -> None:
        self._send(0, _CONTINUE)

    def finish(self, error: int = 0) -> None:
        self._send(-error, 0)

    def finish_with_descriptor(self, fd: int, flags: int) -> None:
        _ioctl(
            self._listener, _ADD_FD, pack("Q4I", self._id, _AS_RESULT, fd, 0, flags & os.O_CLOEXEC)
        )

    def replace_descriptor(self, theirs: int, fd: int, flags: int) -> None:
        request = pack("Q4I", self._id, _AT_NUMBER, fd, theirs, flags & os.O_CLOEXEC)
        _ioctl(self._listener, _ADD_FD, request)

    def _send(self, error: int, flags: int) -> None:
        try:
            _ioctl(self._listener, _SEND, pack("QqiI", self._id, 0, error, flags))
        except OSError:
            pass  # it has been killed meanwhile
