"""The guest of `firejail`, whose own process is the first of the PID namespace."""

from __future__ import annotations

from hutch._guest.confine.sequence import confine
from hutch._guest.entry import spawned
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits.shared_user import SharedUserWatchdog
from hutch._os import orphans

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.control_messages import SpawnedStart


def main(startup_modules: set[str]) -> NoReturn:
    spawned.serve(startup_modules, _make_guest)


def _make_guest(channel: _socket.socket, start: SpawnedStart) -> Guest:
    assert start["plan"]
    confine(start["plan"])
    orphans.adopt()
    return Guest(channel, start["settings"], SharedUserWatchdog)
