"""The template of `native`. Each guest is the first process of a PID namespace.

template ── guest ── the code

template ── forker ─┬─ guest           a slot
                    └─ the code
"""

from __future__ import annotations

import os

from hutch._guest.confine import mounts, rootfs, sandbox_root
from hutch._guest.confine.sequence import confine, make_undumpable
from hutch._guest.confine.slot_namespaces import SlotNamespaces
from hutch._guest.server import forker
from hutch._guest.server.guest import Guest
from hutch._guest.zygote import template
from hutch._os import namespaces
from hutch._wire import control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.control_messages import ControlMessage, NativeStart, TemplateStart
    from hutch._wire.settings import GuestSettings


def main(startup_modules: set[str]) -> NoReturn:
    template.serve(startup_modules, NativeHooks)


class NativeHooks:
    def __init__(self, start: TemplateStart) -> None:
        if start["type"] != "native_template":
            raise control.unexpected(start)
        self._view = start["view"]
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        namespaces.enter(self._own_pids, namespaces.PID)  # a probe: `fork` cannot report a failure
        # Modules may write caches as they load. Those are gone before the first fork.
        self._scratch = start["scratch"] if start["preload"] else []
        for folder in self._scratch:
            rootfs.overmount_tmpfs(folder, self._view)

    def after_preload(self) -> None:
        for folder in self._scratch:
            mounts.detach(folder)

    def fork(self, *, for_slot: bool) -> int:
        if for_slot:
            return os.fork()
        pid = None
        try:
            namespaces.unshare(namespaces.PID)
            pid = os.fork()
        finally:
            if pid != 0:
                namespaces.enter(self._own_pids, namespaces.PID)
        return pid

    def confine(
        self, channel: _socket.socket, start: ControlMessage, trees: list[int]
    ) -> template.FirstProcess:
        if start["type"] != "native":
            raise control.unexpected(start)
        os.close(self._own_pids)
        root, link = start["root"], _become_forker(channel, start) if start["is_slot"] else None
        confine(
            start["plan"], lambda: sandbox_root.build(root, trees, self._view, self._finish_root)
        )
        if link is None:
            return self._first_process(channel, start["settings"])
        slots_forker = forker.Forker(link)
        slots_forker.renew()
        return Guest(channel, start["settings"], forker=slots_forker)

    def _finish_root(self) -> None:
        pass

    def _first_process(
        self, channel: _socket.socket, settings: GuestSettings
    ) -> template.FirstProcess:
        return Guest(channel, settings)


def _become_forker(channel: _socket.socket, start: NativeStart) -> _socket.socket:
    """Returns only in a fork, which is to be the guest, with its end of their link."""
    guests_end, forkers_end = forker.new_link()
    namespaces.unshare(namespaces.PID)
    if guest := os.fork():
        make_undumpable()
        slot = SlotNamespaces(start, guest)
        channel.close()
        guests_end.close()
        forker.serve(forkers_end, slot.confine_child, slot.renew)
    forkers_end.close()
    return guests_end
