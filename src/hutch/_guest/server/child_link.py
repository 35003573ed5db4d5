"""A command's process's side of its link to the guest.

Two pipes carry the channel's frames. The guest sends one REQUEST, an `ExecRequest`. Back come an
ENTRY, `MainPid`, from a subreaper or a spawner; then a REPLY, `ExitReport`, or a FAILURE with the
reason.
"""

from __future__ import annotations

import os
import select

from hutch._wire import framing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    from hutch._guest.server.limits.interfaces import ExitReport
    from hutch._wire.replies import Failure
    from hutch._wire.requests import Program

    class ExecRequest(Program):
        profile: str | None
        task_limit: int | None
        spawn: bool

    class MainPid(TypedDict):
        pid: int


CANNOT_RUN = 126

_ANY_SIZE = 2**31 - 1


class Ends:
    """The child's own descriptors."""

    def __init__(self, cgroups: list[int], streams: list[int], request: int, reports: int) -> None:
        self.cgroups, self.streams, self.request, self.reports = cgroups, streams, request, reports

    @classmethod
    def received(cls, descriptors: list[int], cgroup_count: int) -> Ends:
        *streams, request, reports = descriptors[cgroup_count:]
        return cls(descriptors[:cgroup_count], streams, request, reports)

    def to_send(self) -> list[int]:
        return [*self.cgroups, *self.streams, self.request, self.reports]

    def read_request(self) -> ExecRequest:
        decoder = framing.Decoder(_ANY_SIZE)
        while data := os.read(self.request, max(decoder.missing, 4096)):
            for _, _, payload in decoder.feed(data):
                request: ExecRequest = framing.decode_trusted(payload)
                return request
        raise framing.ProtocolError("the guest sent no request")


def first_readable(*descriptors: int, within: float | None = None) -> int | None:
    waiting = select.poll()
    for fd in descriptors:
        waiting.register(fd, select.POLLIN)
    ready = waiting.poll(within and 1000 * within)
    return ready[0][0] if ready else None


def report(reports: int, kind: int, message: MainPid | ExitReport | Failure) -> None:
    try:
        os.write(reports, framing.frame(kind, 0, framing.encode(message)))
    except OSError:
        os._exit(CANNOT_RUN)  # the guest has closed the pipe
