"""The template of `landlock`, and how each of its forks confines itself."""

from __future__ import annotations

import os
import sys

from hutch._guest.confine import capabilities, verify
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits import socket_buffers
from hutch._guest.server.limits.shared_user import SharedUserWatchdog
from hutch._guest.supervisor.handlers import Supervisor
from hutch._guest.supervisor.self_test import probe_notifications
from hutch._guest.zygote import template
from hutch._os import landlock, libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.framing import Message


def main(startup_modules: set[str]) -> NoReturn:
    template.serve(startup_modules, _LandlockHooks)


class _LandlockHooks:
    def __init__(self, settings: Message) -> None:
        self._settings = settings
        self._abi: int = settings["abi"]
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise OSError(None, "this kernel was built without CONFIG_PROC_CHILDREN")
        probe_notifications(bytes.fromhex(settings["filter"]))
        self._common = self._rules(settings["readable"], landlock.READ)
        self._common += self._rules(settings["devices"], landlock.DEVICE)
        self._terminals = self._rules(settings["terminals"], landlock.DEVICE)  # for the guest alone

    def after_preload(self) -> None:
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["tempdir"] = None  # each sandbox has its own

    def fork(self) -> int:
        return os.fork()

    def confine(self, channel: _socket.socket, plan: Message, trees: list[int]) -> Guest:
        """The order matters."""
        os.setsid()
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        granted = self._common + self._rules(plan["readable"], landlock.READ)
        granted += self._rules(plan["writable"], landlock.WRITE)
        _drop_privileges(plan["user"])
        _enforce(self._abi, granted + self._terminals, scoped=True)
        supervisor = Supervisor(self._settings, plan["writable"], plan["shared_memory"])

        def confine_command(stdin: int) -> None:
            own = self._rules(
                [f"/proc/self/fd/{stdin}"] if os.isatty(stdin) else [], landlock.DEVICE
            )
            _enforce(self._abi, granted + own, scoped=False)
            supervisor.install_filter()  # last: from here on, calls wait for the guest
            verify.require(verify.own_filter())

        socket_buffers.open_interface()
        guest = Guest(channel, plan["guest"], SharedUserWatchdog, confine_command)
        supervisor.serve_for(guest)
        return guest

    def _rules(self, paths: list[str], rights: int) -> list[tuple[int, bytes]]:
        return [landlock.rule(path, rights, self._abi) for path in paths]


def _enforce(abi: int, granted: list[tuple[int, bytes]], *, scoped: bool) -> None:
    ruleset = landlock.ruleset(abi, granted, scoped=scoped)
    landlock.enforce(ruleset)
    os.close(ruleset)


def _drop_privileges(user: list[int] | None) -> None:
    if os.geteuid() == 0:
        try:
            capabilities.limit_bounding_set(())
        except PermissionError:
            pass  # with no_new_privs, nothing can be gained from it
    if user:
        uid, gid = user
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    capabilities.set_capabilities(())
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    verify.require(verify.privileges(bounded=False))
