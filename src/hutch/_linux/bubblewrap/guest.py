"""The guest of `bubblewrap`: the first process of its PID namespace."""

from __future__ import annotations

import os

from hutch._guest import spawned
from hutch._guest.server import Guest
from hutch._guest.split_disk import SplitDisk
from hutch._linux import wrapped

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._guest.c_modules import _socket
    from hutch._guest.wire import Message


def main(startup_modules: set[str]) -> NoReturn:
    spawned.serve(startup_modules, _Guest)


class _Guest(Guest):
    def __init__(self, channel: _socket.socket, plan: Message) -> None:
        checks = {"the guest as the first process": os.getpid() == 1}
        wrapped.seal(plan, checks | wrapped.shown_as_planned(plan))
        super().__init__(channel, plan["guest"])
        # bwrap cannot split one file system among several folders.
        self.disk = SplitDisk(plan["guest"]["disk"], self)
