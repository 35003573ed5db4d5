"""The guest of `bubblewrap`: the first process of its PID namespace."""

from __future__ import annotations

import os

from hutch._guest.confine import wrapped
from hutch._guest.entry import spawned
from hutch._guest.server.guest import Guest
from hutch._guest.server.limits.split_disk import SplitDisk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.framing import Message


def main(startup_modules: set[str]) -> NoReturn:
    spawned.serve(startup_modules, _Guest)


class _Guest(Guest):
    def __init__(self, channel: _socket.socket, plan: Message) -> None:
        checks = {"the guest as the first process": os.getpid() == 1}
        wrapped.finish_confinement(plan, checks | wrapped.check_mounts(plan))
        super().__init__(channel, plan["guest"])
        # bwrap cannot split one file system among several folders.
        self.disk = SplitDisk(plan["guest"]["disk"], self)
