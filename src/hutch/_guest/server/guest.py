"""The guest: a sandbox's first process. It serves the host until the channel closes."""

from __future__ import annotations

import errno
import os
import resource
import time

from hutch._c_modules import _signal
from hutch._guest.server import ports
from hutch._guest.server.channel import Channel, Exchange, PipePair
from hutch._guest.server.child import describe_error, exit_report
from hutch._guest.server.command import CommandExchange
from hutch._guest.server.files import FileOperation
from hutch._guest.server.limits.disk import Disk
from hutch._guest.server.limits.watchdog import Watchdog
from hutch._guest.server.limits.watched_disk import WatchedDisk
from hutch._guest.server.loop import Loop
from hutch._guest.server.parent_death import ParentDeathPipes
from hutch._guest.server.unpack import UnpackExchange
from hutch._os import libc, processes
from hutch._wire import framing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from hutch._c_modules import _socket
    from hutch._wire.replies import Measured
    from hutch._wire.requests import Measure, Request
    from hutch._wire.settings import GuestSettings

# The kernel drops the signals that a namespace's first process has no handler for. Blocking the
# rest covers the handlers that Python and preloaded modules install.
_BLOCKED = _signal.valid_signals() - {_signal.SIGCHLD}
_EXIT_POLL_INTERVAL = 0.0005
_REFREEZE = 1.0


class Guest:
    def __init__(
        self,
        sock: _socket.socket | PipePair,
        settings: GuestSettings,
        watchdog: Callable[[Guest], Watchdog] = Watchdog,
        confine_command: Callable[[int], None] | None = None,
    ) -> None:
        self.alone = settings["alone"]
        self.uses_subreapers = not self.alone and not settings["cgroups"]
        self.profile = settings["profile"]
        self.confine_command = confine_command
        self.children: dict[int, CommandExchange] = {}
        self.loop = Loop()
        self.channel = Channel(self.loop, sock, self._on_request)
        self.parent_death_pipes = ParentDeathPipes()
        self.unreported: set[str] = set()
        """Limits hit by earlier commands' background processes, for the next result to report."""
        self._is_frozen = False
        self.watchdog = watchdog(self)
        self.disk = (Disk if settings["disk"]["in_memory"] else WatchedDisk)(settings["disk"], self)

    def serve(self) -> NoReturn:
        # No `finally` here or below: a warm child leaves through these frames to run its script.
        try:
            self._listen_for_children()
            while self.channel.open:
                self.loop.run_once()
                self.channel.flush()
            for exchange in list(self.channel.exchanges.values()):
                if isinstance(exchange, UnpackExchange):
                    exchange.abandon()
        except Exception as error:
            fatal_error = framing.encode({"message": describe_error(error)})
            self.channel.outbox.put(framing.FAILURE, 0, fatal_error, urgent=True)
            self.channel.flush()
        if os.getpid() != 1:  # otherwise the kernel kills them
            self.children.clear()
            self._end_every_process()
        os._exit(0)

    def reap(self) -> bool:
        """Collect the children that have ended. False once there is no child at all."""
        ended, stopped = [], []
        try:
            while (waited := os.wait4(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if os.WIFSTOPPED(waited[1]):
                    stopped.append((self.children.get(waited[0]), exit_report(*waited[1:])))
                    continue
                ended.append((self.children.pop(waited[0], None), exit_report(*waited[1:])))
            remaining = True
        except ChildProcessError:
            remaining = processes.has_orphans()
        for _, how in ended:
            self.watchdog.reaped(how)
        for command, how in ended:
            if command:
                command.reaped(how)
        for command, how in stopped:
            if command:
                command.stopped(how)
        return remaining

    def kill_orphans(self) -> bool:
        """Kill what belongs to no command. True once there is no such process."""
        if not self.watchdog.kill_descendants():
            return False
        if self.alone:
            if remaining := self.reap():
                processes.signal_all()
            return not remaining
        if not self.uses_subreapers:
            return True  # each belongs to a cgroup, which the host kills
        table = processes.scan()
        own = os.getpid()
        orphans = [pid for pid in table if table[pid].parent == own and pid not in self.children]
        for pid in processes.descendants(table, orphans):
            processes.send_signal(pid)
        for pid in orphans:
            processes.send_signal(-pid)  # a group signal also catches a chain of forks
        return not orphans

    def _listen_for_children(self) -> None:
        self._wakeups, notifier = os.pipe()
        for fd in (self._wakeups, notifier):
            os.set_blocking(fd, False)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, _BLOCKED)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.set_wakeup_fd(notifier, warn_on_full_buffer=False)
        self.loop.on_readable(self._wakeups, self._on_child_signal)
        most = libc.most_open_files(resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def _on_child_signal(self) -> None:
        os.read(self._wakeups, 4096)
        self.reap()
        if self.uses_subreapers:
            self.kill_orphans()  # the code may have killed its subreaper to escape the watchdog

    def _on_request(self, number: int, request: Request) -> None:
        channel = self.channel
        try:
            match request["op"]:
                case "command":
                    CommandExchange(self, number, request)
                case "read" | "stat" | "list" | "pack" | "move" | "remove":
                    FileOperation(channel, number, self.disk, request)
                case "unpack":
                    UnpackExchange(channel, number, self.disk, request)
                case "measure":
                    measured = self._measure(request)
                    Exchange(channel, number).reply(measured)
                case "reset":
                    self._reset()
                    Exchange(channel, number).reply()
                case "freeze":
                    self._schedule_freeze(request["after"])
                    Exchange(channel, number).reply()
                case "listen":
                    ports.ListenExchange(channel, number, request)
                case "accept":
                    ports.AcceptExchange(channel, number, request)
                case "connect":
                    ports.ConnectExchange(channel, number, request)
                case op:
                    raise framing.unknown("request", op)
        except OSError as error:
            Exchange(channel, number).fail(error)
        self.watchdog.after_request()

    def _measure(self, request: Measure) -> Measured:
        command = self.channel.exchanges.get(request["command"] or 0)
        reading = self.watchdog.reading(
            command.limits.tally if isinstance(command, CommandExchange) else None
        )
        disk = self.disk.used() if request["exact"] else self.disk.last_used()
        return {**reading, "disk": disk, "disk_full": self.disk.refuses_writes()}

    def _schedule_freeze(self, after: float | None) -> None:
        """The sandbox expires then. The host closes it, and until it can, nothing runs."""
        self.loop.cancel(self._freeze)
        if self._is_frozen:  # the host extended the expiry just in time
            self._is_frozen = False
            processes.signal_all(_signal.SIGCONT)
        if after is not None:
            self.loop.call_later(after, self._freeze)

    def _freeze(self) -> None:
        self._is_frozen = True
        processes.signal_all(_signal.SIGSTOP)
        self.loop.call_later(_REFREEZE, self._freeze)  # a fork may have been missed

    def _reset(self) -> None:
        self._schedule_freeze(None)
        self._end_every_process()
        self.unreported.clear()
        self.disk.clear()
        if processes.has_system_v_objects():
            raise OSError(errno.EBUSY, "System V IPC objects are left")

    def _end_every_process(self) -> None:
        while self.reap():
            processes.signal_all()
            time.sleep(_EXIT_POLL_INTERVAL)

    def _started_commands(self) -> list[CommandExchange]:
        exchanges = self.channel.exchanges.values()
        return [each for each in exchanges if isinstance(each, CommandExchange) and each.started]

    def is_busy(self) -> bool:
        waiting = sum(command.on_standby for command in self.children.values())
        return len(processes.pids()) > waiting * (1 + self.uses_subreapers)

    def is_working(self) -> bool:
        return any(command.limits.is_working for command in self._started_commands())

    def code_processes(self) -> list[processes.ProcessInfo]:
        own = set(self.children) if self.uses_subreapers else set()
        own.update(command.main for command in self.children.values() if not command.started)
        return [process for pid, process in processes.scan().items() if pid not in own]

    def on_disk_full(self) -> None:
        for command in self._started_commands():
            if command.limits.is_working:
                command.limits.also_met.add("disk_limit")

    def on_disk_overflow(self) -> None:
        if not self.is_working() and self.is_busy():
            self.unreported.add("disk_limit")
        for command in self._started_commands():
            command.limits.mark_exceeded("disk_limit")
            command.kill()
        processes.signal_all()  # the write cannot be attributed to a process
        for pid, command in self.children.items():
            if command.on_standby:  # or the next command could be given to it as it dies
                processes.await_end(pid)
