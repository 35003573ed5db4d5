"""The broker of `landlock`. With no PID namespace to end a sandbox, it kills the orphans."""

from __future__ import annotations

import os

from hutch._guest.broker import service
from hutch._os import libc, processes
from hutch._wire import control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from hutch._wire.control_messages import BrokerStart, ControlMessage


def main() -> NoReturn:
    service.serve(_Broker)


class _Broker:
    def __init__(self, start: BrokerStart) -> None:
        self._start = start
        self._template = 0
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)

    def start_template(self) -> int:
        argv = self._start["template_argv"]
        self._template = os.posix_spawn(argv[0], argv, self._start["template_env"])
        return self._template

    def handle_request(
        self, request: ControlMessage, received: list[int], opened: list[int]
    ) -> None:
        if request["type"] != "kill_orphans":
            raise control.unexpected(request)
        self._end_children(but=self._template)

    def end_all(self) -> None:
        self._end_children(but=None)

    def _end_children(self, but: int | None) -> None:
        """Each one's children are reparented to the broker as it dies, and are killed next."""
        while orphans := [pid for pid in processes.children(os.getpid()) if pid != but]:
            for pid in orphans:
                processes.send_signal(-pid)
                processes.send_signal(pid)
            for pid in orphans:
                os.waitpid(pid, 0)
