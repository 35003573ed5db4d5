"""The template of `landlock`, and how each of its forks confines itself."""

from __future__ import annotations

import os
import sys

from hutch._guest.confine import verify
from hutch._guest.confine.sequence import confine
from hutch._guest.seccomp_supervisor.handlers import Supervisor
from hutch._guest.seccomp_supervisor.self_test import probe_notifications
from hutch._guest.server import forker
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits.shared_user import SharedUserWatchdog
from hutch._guest.zygote import template
from hutch._os import landlock, libc, processes
from hutch._wire import control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.control_messages import ControlMessage, TemplateStart


def main(startup_modules: set[str]) -> NoReturn:
    template.serve(startup_modules, _LandlockHooks)


class _LandlockHooks:
    def __init__(self, settings: TemplateStart) -> None:
        if settings["type"] != "landlock_template":
            raise control.unexpected(settings)
        self._settings = settings
        self._abi = settings["abi"]
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise OSError(None, "this kernel was built without CONFIG_PROC_CHILDREN")
        probe_notifications(bytes.fromhex(settings["filter"]))
        self._common = self._rules(settings["readable"], landlock.READ)
        self._common += self._rules(settings["devices"], landlock.DEVICE)
        self._terminals = self._rules(settings["terminals"], landlock.DEVICE)  # for the guest alone

    def after_preload(self) -> None:
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["tempdir"] = None  # each sandbox has its own

    def fork(self, *, for_slot: bool) -> int:
        return os.fork()

    def confine(self, channel: _socket.socket, start: ControlMessage, trees: list[int]) -> Guest:
        if start["type"] != "landlock":
            raise control.unexpected(start)
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        # These are opened with the caller's rights.
        granted = self._common + self._rules(start["readable"], landlock.READ)
        slot_folder = start["slot_folder"]
        writable = self._rules([slot_folder] if slot_folder else start["writable"], landlock.WRITE)
        ruleset = landlock.ruleset(self._abi, granted + writable + self._terminals, scoped=True)
        confine(start["plan"], ruleset=ruleset)
        supervisor = Supervisor(self._settings, start["writable"], start["shared_memory"])

        def confine_command(stdin: int) -> None:
            own = self._rules(
                [f"/proc/self/fd/{stdin}"] if os.isatty(stdin) else [], landlock.DEVICE
            )
            own += self._rules(start["writable"], landlock.WRITE) if slot_folder else writable
            landlock.restrict_self(landlock.ruleset(self._abi, granted + own, scoped=False))
            verify.require_landlock()
            supervisor.install_filter()  # last: from here on, calls wait for the guest
            verify.require_own_filter()

        slots_forker = _start_forker(channel, supervisor, confine_command) if slot_folder else None
        guest = Guest(channel, start["settings"], SharedUserWatchdog, confine_command, slots_forker)
        supervisor.serve_for(guest)
        return guest

    def _rules(self, paths: list[str], rights: int) -> list[tuple[int, bytes]]:
        return [landlock.rule(path, rights, self._abi) for path in paths]


def _start_forker(
    channel: _socket.socket, supervisor: Supervisor, confine_command: Callable[[int], None]
) -> forker.Forker:
    """It is the guest's child, so that the code's orphans come to the guest."""
    guests_end, forkers_end = forker.new_link()
    if (pid := os.fork()) == 0:
        channel.close()
        guests_end.close()
        supervisor.protect_forker()
        forker.serve(forkers_end, confine_command)
    forkers_end.close()
    processes.forker = pid
    return forker.Forker(guests_end)
