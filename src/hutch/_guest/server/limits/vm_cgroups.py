"""Limits and usage from cgroups that the guest manages, since the host cannot reach them."""

from __future__ import annotations

import os

from hutch._guest.server.limits.watchdog import UsageTally, Watchdog
from hutch._os.cgroup import CgroupV2

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._guest.server.limits.interfaces import Command, ExitReport, Sandbox
    from hutch._os.cgroup import Cgroup
    from hutch._wire.replies import ProcessUsage
    from hutch._wire.requests import WatchedLimits
    from hutch._wire.settings import CgroupLimits


class _CommandAccount(UsageTally):
    def __init__(self, command: Command, cgroup: Cgroup) -> None:
        super().__init__(command, {"memory": None, "processes": None, "separate": False}, 0)
        self.move_to(cgroup)

    def move_to(self, cgroup: Cgroup) -> None:
        self.cgroup = cgroup
        for cgroup_fd in cgroup.open_join_fds():
            try:
                os.write(cgroup_fd, b"%d" % self.command.pid)
            except ProcessLookupError:
                pass
            finally:
                os.close(cgroup_fd)

    def begin(self) -> None:
        self.cgroup.mark()
        self._cpu_before = self.cgroup.cpu_time()

    def record_limits_hit(self) -> None:
        oom_kills, refused_forks = self.cgroup.oom_kills(), self.cgroup.refused_forks()
        if oom_kills > self.oom_kills:
            self.command.limits.met("memory_limit")
        if refused_forks > self.refused_forks:
            self.command.limits.met("process_limit")
        self.oom_kills, self.refused_forks = oom_kills, refused_forks

    def cpu_used(self) -> float:
        return self.cgroup.cpu_time() - self._cpu_before

    def settle(self, ending: ExitReport) -> ExitReport:
        self.record_limits_hit()
        peak = self.cgroup.peak_memory() or ending["peak_memory"]
        if self.limits["separate"]:
            self.cgroup.kill()  # nothing may keep running outside the sandbox's limits
        return ending | {"cpu_time": self.cpu_used(), "peak_memory": peak}


class CgroupWatchdog(Watchdog):
    """One cgroup for the sandbox, and one below it for each command."""

    def __init__(self, guest: Sandbox, cgroups: str, limits: CgroupLimits) -> None:
        super().__init__(guest)
        self._cgroups = cgroups
        self._cpus = limits["cpus"]
        self._accounts: dict[Command, _CommandAccount] = {}
        # The process prestarted for the next command does not count against the code.
        processes = limits["processes"] and limits["processes"] + (not guest.alone)
        self._sandbox = self._new_cgroup(limits["memory"], processes, nested=True)

    def _new_cgroup(self, memory: int | None, processes: int | None, *, nested: bool) -> Cgroup:
        cgroup = CgroupV2(None, self._cgroups)
        cgroup.limit(memory, self._cpus, processes, nested=nested)
        return cgroup

    def after_request(self) -> None:
        for command in self._guest.children.values():
            if command.on_standby:  # at once, since the code can take control of such a process
                self._account_of(command)

    def _account_of(self, command: Command) -> _CommandAccount:
        if command not in self._accounts:
            self.enforce()  # before the counters are removed with their cgroups
            self._accounts = {
                each: account
                for each, account in self._accounts.items()
                if each.open or not account.cgroup.remove()
            }
            self._accounts[command] = _CommandAccount(command, self._sandbox.child())
        return self._accounts[command]

    def watch(self, command: Command, limits: WatchedLimits) -> UsageTally:
        account = self._account_of(command)
        account.limits = limits
        first = account.cgroup
        if limits["separate"]:
            account.move_to(self._new_cgroup(limits["memory"], limits["processes"], nested=False))
            first.remove()
        elif not first.process_count():  # it was killed while idle, and has been forked again
            account.move_to(self._sandbox.child())
            first.remove()
        account.begin()
        return account

    def kill_descendants(self) -> bool:
        killed = [each for command, each in self._accounts.items() if command.killed]
        return all([account.cgroup.kill() for account in killed])  # noqa: C419 - every one

    def reading(self, tally: UsageTally | None) -> ProcessUsage:
        account = tally if isinstance(tally, _CommandAccount) else None
        cgroup = account.cgroup if account else self._sandbox
        return {
            "cpu_time": account.cpu_used() if account else cgroup.cpu_time(),
            "memory": cgroup.memory(),
            "peak_memory": cgroup.peak_memory() or cgroup.memory(),
            "processes": cgroup.processes_of_commands(),
            "oom_kills": cgroup.oom_kills(),
            "refused_forks": cgroup.refused_forks(),
        }

    def enforce(self) -> None:
        for command, account in self._accounts.items():
            if command.started:
                account.record_limits_hit()

    def poll(self, just_ended: Command | None = None) -> None:
        self.enforce()
