"""The template of `native`. Each of its forks is the first process of a PID namespace."""

from __future__ import annotations

import os

from hutch._guest.confine import mounts, rootfs
from hutch._guest.confine.sequence import confine
from hutch._guest.server.guest import Guest
from hutch._guest.zygote import template
from hutch._os import namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.framing import Message


def main(startup_modules: set[str]) -> NoReturn:
    template.serve(startup_modules, NativeHooks)


class NativeHooks:
    def __init__(self, settings: Message) -> None:
        self._view = settings["view"]
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        namespaces.enter(self._own_pids, namespaces.PID)  # a probe: `fork` cannot report a failure
        # Modules may write caches as they load. Those are gone before the first fork.
        self._scratch = settings["scratch"] if settings["preload"] else []
        for folder in self._scratch:
            rootfs.overmount_tmpfs(folder, self._view)

    def after_preload(self) -> None:
        for folder in self._scratch:
            mounts.detach(folder)

    def fork(self) -> int:
        pid = None
        try:
            namespaces.unshare(namespaces.PID)
            pid = os.fork()
        finally:
            if pid != 0:
                namespaces.enter(self._own_pids, namespaces.PID)
        return pid

    def confine(
        self, channel: _socket.socket, plan: Message, trees: list[int]
    ) -> template.FirstProcess:
        os.close(self._own_pids)
        confine(plan, trees, self._view)
        return Guest(channel, plan["guest"])
