"""The guest of `firejail`, whose own process is the first of the PID namespace."""

from __future__ import annotations

import os

from hutch._guest.confine import wrapped
from hutch._guest.entry import spawned
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits.shared_user import SharedUserWatchdog
from hutch._os import orphans

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.framing import Message


def main(startup_modules: set[str]) -> NoReturn:
    spawned.serve(startup_modules, _make_guest)


def _make_guest(channel: _socket.socket, plan: Message) -> Guest:
    shared_memory_is_own = os.stat("/dev/shm").st_dev != plan["callers_shared_memory"]
    checks = {
        "hiding the host's files": not os.path.exists(plan["canary"]),
        "a /dev/shm of its own": shared_memory_is_own,
    }
    for path, target in plan["links"].items():  # or else firejail mounted something else
        checks[f"the link {path}"] = os.path.realpath(path) == target
    wrapped.finish_confinement(plan, checks | wrapped.check_mounts(plan))
    orphans.adopt()
    return Guest(channel, plan["guest"], SharedUserWatchdog)
