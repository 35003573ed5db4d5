"""The guest of `bubblewrap`: the first process of its PID namespace."""

from __future__ import annotations

from hutch._guest.confine.sequence import confine
from hutch._guest.entry import spawned
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits.split_disk import SplitDisk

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
    guest = Guest(channel, start["settings"])
    # bwrap cannot split one file system among several folders.
    guest.disk = SplitDisk(start["settings"]["disk"], guest)
    return guest
