"""Limits on memory, processes and CPU time where there is no cgroup to hold them."""

from __future__ import annotations

import os
from time import process_time

from hutch._guest import libc, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.command import Command
    from hutch._guest.processes import Process
    from hutch._guest.server import Guest
    from hutch._guest.wire import Message

_SHORTEST_REST = 0.02
_REST_PER_WORK = 4
_STANDBY_TASKS = 2  # the next command's keeper and process


class Tally:
    """What one command's tree has used."""

    def __init__(self, command: Command, limits: Message, own_tasks: int) -> None:
        self.command = command
        self.limits = limits
        self.task_limit: int | None = limits["processes"] and limits["processes"] + own_tasks
        self.tree: list[Process] = []
        self.cpu_time = 0.0
        self.reaped_cpu = 0.0
        self.peak_memory = 0
        self.oom_kills = self.refused_forks = 0
        self._last_seen: dict[tuple[int, int], float] = {}
        self._vanished_cpu = 0.0

    def count_cpu(self, keeper: Process | None) -> None:
        # A parent that ignores SIGCHLD is never charged for its children, hence the second sum.
        charged = sum(process.own_cpu + process.children_cpu for process in self.tree)
        charged += keeper.children_cpu if keeper else self.reaped_cpu
        now = {process.identity: process.own_cpu for process in self.tree}
        self._vanished_cpu += sum(cpu for who, cpu in self._last_seen.items() if who not in now)
        self._last_seen = now
        self.cpu_time = max(self.cpu_time, charged, self._vanished_cpu + sum(now.values()))

    def settle(self, ending: Message) -> Message:
        return ending | {
            "cpu_time": max(self.cpu_time, self.reaped_cpu, ending["cpu_time"]),
            "peak_memory": max(self.peak_memory, ending["peak_memory"]),
        }


class Watchdog:
    """Looks at the code's processes every few milliseconds for as long as any of them lives."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self._tallies: list[Tally] = []
        self._retired_cpu = 0.0
        self._peak_memory = 0

    def watch(self, command: Command, limits: Message) -> Tally:
        guest = self._guest
        own_tasks = 1 + (len(guest.children) + _STANDBY_TASKS if guest.uses_keepers else 0)
        processes.get_to_know(command.pid, is_keeper=guest.uses_keepers)
        self._tallies.append(Tally(command, limits, own_tasks))
        guest.loop.call_later(_SHORTEST_REST, self._patrol)
        return self._tallies[-1]

    def task_limit(self, command: Command, limits: Message) -> int | None:
        """What `watch` would allow, without beginning to watch."""
        self.watch(command, limits)
        return self._tallies.pop().task_limit

    def before_fork(self) -> None:
        """The guest is about to fork a command's process, and perhaps its keeper."""

    def reaped(self, ending: Message) -> None:
        if self._tallies and self._guest.alone:
            self._tallies[-1].reaped_cpu += ending["cpu_time"]

    def look(self, just_ended: Command | None = None) -> None:
        """Bring every tally up to date."""
        if not self._tallies:
            return
        table = processes.scan()
        tasks = 1 + sum(process.threads for process in table.values())
        for tally in self._tallies[:]:
            command = tally.command
            keeper = table.get(command.pid) if self._guest.uses_keepers else None
            if not command.open and keeper is None:
                self._retired_cpu += tally.cpu_time
                self._tallies.remove(tally)
                continue
            below = processes.descendants(table, [command.pid])[1:]
            tasks_before = sum(process.threads for process in tally.tree)
            tally.tree = [table[pid] for pid in (table if self._guest.alone else below)]
            tally.count_cpu(keeper)
            if libc.DARWIN and keeper and not command.open and not below:
                processes.send_signal(keeper.pid)  # it cannot tell that it has nothing left to keep
            # By now its own process has gone, and its keeper may have.
            gone = 1 + (self._guest.uses_keepers and not keeper) if command is just_ended else 0
            grew = sum(process.threads for process in tally.tree) > tasks_before
            if tally.task_limit and tasks + gone >= tally.task_limit and (grew or gone):
                tally.refused_forks += 1
                command.evidence.add("process_limit")

    def reading(self, tally: Tally | None) -> Message:
        """The figures of one command, or of them all."""
        self.look()
        chosen = [tally] if tally else self._tallies
        tree = [process for each in chosen for process in each.tree]
        memory = sum(process.memory() for process in tree)
        memory += 0 if tally else self._guest.disk.in_memory()
        return {
            "cpu_time": sum(each.cpu_time for each in chosen) + (0 if tally else self._retired_cpu),
            "memory": memory,
            "peak_memory": max(memory, tally.peak_memory if tally else self._peak_memory),
            "processes": sum(process.threads for process in tree),
            "oom_kills": sum(each.oom_kills for each in chosen),
            "refused_forks": sum(each.refused_forks for each in chosen),
        }

    def _patrol(self) -> None:
        started = process_time()
        self.look()
        for tally in self._tallies[:]:
            if tally.limits["cpu_time"] and tally.cpu_time >= tally.limits["cpu_time"]:
                tally.command.kill("cpu_limit")
            if tally.limits["separate"]:
                self._hold_memory([tally], 0)
        if shared := [tally for tally in self._tallies if not tally.limits["separate"]]:
            elsewhere = self._guest.disk.in_memory() + processes.system_v_memory()
            self._hold_memory(shared, elsewhere)
        if self._tallies:
            rest = max(_SHORTEST_REST, _REST_PER_WORK * (process_time() - started))
            self._guest.loop.call_later(rest, self._patrol)

    def _most_in_use(self) -> float:
        """A bound on the code's memory, for kernels whose figures count shared pages twice."""
        return float("inf")

    def _hold_memory(self, tallies: list[Tally], elsewhere: int) -> None:
        """Kill the largest processes until the rest fit, as the kernel would."""
        limit = tallies[0].limits["memory"] or float("inf")
        members = [(process, tally) for tally in tallies for process in tally.tree]
        hidden = _memory_files([process for process, _ in members])
        sizes = [
            process.resident + extra for (process, _), extra in zip(members, hidden, strict=True)
        ]
        if sum(sizes) + elsewhere > min(limit, self._peak_memory):  # only then is exactness needed
            sizes = [
                each.memory() + extra for (each, _), extra in zip(members, hidden, strict=True)
            ]
        total = min(sum(sizes) + elsewhere, self._most_in_use())
        self._peak_memory = max(self._peak_memory, int(total))
        ranked = sorted(zip(sizes, members, strict=True), key=lambda pair: pair[0])
        for tally in tallies:
            own = sum(size for size, (_, owner) in ranked if owner is tally)
            tally.peak_memory = max(tally.peak_memory, own)
        while total > limit and ranked:
            size, (process, tally) = ranked.pop()
            tally.oom_kills += 1
            tally.command.evidence.add("memory_limit")
            processes.send_signal(process.pid)
            total -= size


def _memory_files(holders: list[Process]) -> list[int]:
    """For each process, the size of the memfd files that it is the first to hold."""
    if libc.DARWIN:
        return [0] * len(holders)
    probe = libc.memfd_create("probe")
    device = os.fstat(probe).st_dev
    os.close(probe)
    seen: set[int] = set()
    sizes = []
    for process in holders:
        files = {file.st_ino: file for file in process.unlinked_files() if file.st_dev == device}
        sizes.append(
            sum(file.st_blocks * 512 for inode, file in files.items() if inode not in seen)
        )
        seen |= files.keys()
    return sizes
