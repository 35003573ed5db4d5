"""The process limit, for a sandbox whose user also has processes outside it."""

from __future__ import annotations

import resource

from hutch._guest.server.limits.watchdog import Watchdog
from hutch._os import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.server.limits.interfaces import Command
    from hutch._guest.server.limits.watchdog import UsageTally
    from hutch._wire.requests import WatchedLimits

_ROOM_FOR_OTHERS = 512


class SharedUserWatchdog(Watchdog):
    """RLIMIT_NPROC counts all of a user's tasks, so here it is only a loose backstop.

    Once the sandbox is over its limit, the command with the most tasks is killed.
    """

    def watch(self, command: Command, limits: WatchedLimits) -> UsageTally:
        tally = super().watch(command, limits)
        if tally.task_limit:
            backstop = tally.task_limit + processes.tasks_on_machine() + _ROOM_FOR_OTHERS
            tally.task_limit = min(backstop, resource.getrlimit(resource.RLIMIT_NPROC)[1] % 2**64)
        return tally

    def poll(self, just_ended: Command | None = None) -> None:
        super().poll(just_ended)
        shared = [tally for tally in self._tallies if not tally.limits["separate"]]
        for group in (shared, *([tally] for tally in self._tallies if tally.limits["separate"])):
            limit = group and group[0].limits["processes"]
            if limit and sum(map(_tasks, group)) > limit:
                self._kill(max(group, key=_tasks))

    def _kill(self, tally: UsageTally) -> None:
        tree, tally.tree = tally.tree, []
        tally.refused_forks += 1
        tally.command.limits.met("process_limit")
        for process in tree:
            processes.send_signal(-process.pid)
            processes.send_signal(process.pid)


def _tasks(tally: UsageTally) -> int:
    return sum(process.threads for process in tally.tree)
