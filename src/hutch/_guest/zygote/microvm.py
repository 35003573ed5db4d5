"""The template of `microvm`. Each fork is confined as a `native` guest is, and starts QEMU."""

from __future__ import annotations

import fcntl
import os
import resource
import select

from hutch._c_modules import _signal
from hutch._guest.confine import mounts
from hutch._guest.zygote import native, template
from hutch._os import libc
from hutch._wire import control
from hutch._wire.vm_layout import CHANNEL_FD, EXPORT, FILE_FDS, QEMU_EXIT_PREFIX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.settings import GuestSettings


def main(startup_modules: set[str]) -> NoReturn:
    template.serve(startup_modules, _MicrovmHooks)


class _MicrovmHooks(native.NativeHooks):
    def _finish_root(self) -> None:
        _make_export()

    def _first_process(self, channel: _socket.socket, settings: GuestSettings) -> _Jailer:
        return _Jailer(channel)


def _make_export() -> None:
    """Through /proc, a guest kernel that the code had taken over could write to QEMU's memory."""
    mounts.attach(mounts.clone("/"), EXPORT)
    for path in ("/proc", *(f"/dev/{name}" for name in os.listdir("/dev"))):
        while os.path.ismount(EXPORT + path):
            mounts.detach(EXPORT + path)


class _Jailer:
    """The first process of the jail. It ends with QEMU or with the channel, and QEMU with it."""

    def __init__(self, channel: _socket.socket) -> None:
        self._channel = channel

    def serve(self) -> NoReturn:
        try:
            self._supervise_qemu()
        finally:
            os._exit(0)

    def _supervise_qemu(self) -> None:
        request, descriptors = control.receive(self._channel)
        if request["type"] != "qemu":
            raise control.unexpected(request)
        console, *files = descriptors[: request["files"]]
        for stream in (1, 2):
            os.dup2(console, stream)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        qemu = os.fork()
        if qemu == 0:
            fd_map = dict(zip(FILE_FDS, files, strict=False)) | {CHANNEL_FD: self._channel.fileno()}
            _exec_qemu(request["argv"], fd_map, descriptors[request["files"] :])
        for fd in descriptors:
            os.close(fd)
        watched = select.poll()
        watched.register(self._channel.fileno(), select.POLLRDHUP)
        watched.register(ended := libc.pidfd_open(qemu), select.POLLIN)
        if ended in dict(watched.poll()):
            code = os.waitstatus_to_exitcode(os.waitpid(qemu, 0)[1])
            os.set_blocking(2, False)  # the console may be full
            os.write(2, f"{QEMU_EXIT_PREFIX}{code}".encode())


def _exec_qemu(argv: list[str], fd_map: dict[int, int], cgroup_fds: list[int]) -> NoReturn:
    try:
        for cgroup_fd in cgroup_fds:
            os.write(cgroup_fd, b"0")
        first_free = max(FILE_FDS) + 1
        moved = {
            to: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, first_free) for to, fd in fd_map.items()
        }
        libc.closerange(min(fd_map), first_free)
        for to, fd in moved.items():
            os.dup2(fd, to)
        libc.closerange(first_free, 2**31 - 1)
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # it holds the code's host files
        os.execve(argv[0], argv, {})
    except OSError as error:
        os.write(2, os.fsencode(f"cannot start {argv[0]}: {error.strerror}"))
    os._exit(1)
