"""One command in a shell. The host holds it to its limits, as the backend sees only the shell."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

from hutch._backends import reactor
from hutch._backends.interface import Connection, Process
from hutch._model.errors import HutchError
from hutch._model.operations import Exit, Reading
from hutch._model.result import Result, Status, Usage
from hutch._sandbox.core import Core
from hutch._sandbox.execution import Execution
from hutch._sandbox.jobs import Job
from hutch._sandbox.shell_bash import Bash
from hutch._sandbox.shell_stdin import Pipe, open_pipe
from hutch._sandbox.sources import Source, chunks

_KILLED = 137
_NO_SHELL = b"hutch: bash could not run the command; the next gets a new shell\n"
_TIME_TO_GIVE_UP = 3.0
_BACKLOG = 2**18  # output that may wait for a slow listener before the command is held up
_LAST_BACKLOG = 2**22  # a command that is being stopped is not held up: past this, output is lost
_SHORTEST_CPU_CHECK = 0.01
_CORES = os.cpu_count() or 1


class Turn:
    def __init__(self, core: Core, connection: Connection, bash: Bash, job: Job) -> None:
        self._connection = connection
        self._bash = bash
        self._job = job
        self._execution = Execution(
            core,
            connection,
            job.policy,
            stop=self._stop,
            cpu_time=self._cpu_time,
            listener=job.listener,
        )
        self._before: Reading | None = None
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._chores: set[asyncio.Task[None]] = set()
        self._typing = asyncio.Lock()
        self._backlog: deque[bytes] = deque()
        self._backlog_size = 0
        self._arrival = asyncio.Event()
        self._room = asyncio.Event()
        self._submitted = False
        self._over = asyncio.Event()

    @property
    def listening(self) -> bool:
        """Whether what the terminal shows now is this command's."""
        return self._submitted and self._bash.status is None and not self._over.is_set()

    async def take(self) -> Result:
        """Run the command. If this is cancelled or fails, the command ends first."""
        try:
            if self._job.stdin is None:
                return await self._follow(None)
            async with open_pipe(self._connection) as pipe:
                return await self._follow(pipe)
        finally:
            self._end()

    async def _follow(self, pipe: Pipe | None) -> Result:
        execution, command = self._execution, self._job.what
        assert isinstance(command, str)
        self._before = await self._measure()
        ending = feeding = None
        try:
            await execution.begin(command, self._job.cancel)
            ending = reactor.background(self._see_through(command, pipe.path if pipe else None))
            ending.add_done_callback(lambda _: self._arrival.set())
            if pipe and self._job.stdin is not None:
                feeding = reactor.background(self._feed(pipe.relay, self._job.stdin))
            result = await self._relay(ending)
        except (Exception, asyncio.CancelledError):
            execution.go_quiet()
            execution.stop(Status.CANCELLED)
            if ending:
                await execution.announce(await self._relay(ending))
            raise
        finally:
            execution.end_chores()
            if feeding:
                feeding.cancel()
        await execution.announce(result)
        if feeding and feeding.done() and not feeding.cancelled():
            feeding.result()  # the caller's own stream may have failed
        return result

    def cancel(self) -> None:
        self._execution.stop(Status.CANCELLED)

    async def kill(self) -> None:
        self.cancel()
        await self._over.wait()

    async def hear(self, data: bytes) -> None:
        if self._backlog_size < _LAST_BACKLOG:
            self._backlog.append(data)
            self._backlog_size += len(data)
            self._arrival.set()
        while self._backlog_size > _BACKLOG and not self._stopping.done():
            self._room.clear()
            await self._room.wait()

    async def type(self, data: bytes) -> None:
        """Waits while the terminal is full. What is left when the command ends is dropped."""
        if not self._over.is_set():
            await reactor.within(None, self._chore(self._type(data)))

    async def _type(self, data: bytes) -> None:
        async with self._typing:
            await self._bash.until(lambda: self._bash.started)
            await self._bash.process.write(data)
            if b"\x03" in data:
                await self._bash.ask_again()

    async def _feed(self, pipe: Process, source: Source) -> None:
        try:
            async for chunk in chunks(source):
                await pipe.write(chunk)
        except Exception:
            self.cancel()  # it must not take a broken stream for a short one
            raise
        pipe.close_stdin()

    async def _relay(self, ending: asyncio.Task[Exit]) -> Result:
        while self._backlog or not ending.done():
            if self._backlog:
                data = self._backlog.popleft()
                self._backlog_size -= len(data)
                self._room.set()
                await self._execution.add("stdout", data)
            else:
                self._arrival.clear()
                await self._arrival.wait()
        return await self._execution.conclude(ending.result())

    async def _see_through(self, command: str, stdin: str | None) -> Exit:
        bash, cancel, began = self._bash, self._job.cancel, time.monotonic()
        try:
            if cancel is not None and cancel.is_set():
                self.cancel()
            if self._stopping.done():
                return Exit(_KILLED, 0.0, Usage(0.0), frozenset())
            self._chore(self._hold_to_timeout())
            self._chore(self._hold_to_cpu_time())
            running = self._chore(self._run(command, stdin))
            either: list[asyncio.Future[Any]] = [running, self._stopping]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if stopped := not running.done():
                await self._abort()
        finally:
            self._end()
        duration = time.monotonic() - began
        if not bash.started and not stopped:
            await self.hear(_NO_SHELL)
            await bash.retire()
        if bash.status is None or not bash.started:
            return self._exit_with_bash(bash.exit.result(), duration, stopped=stopped)
        return await self._exit(_KILLED if stopped else bash.status, duration)

    async def _run(self, command: str, stdin: str | None) -> None:
        self._submitted = True
        await self._bash.submit(command, stdin)
        await self._bash.until_idle()

    async def _abort(self) -> None:
        bash = self._bash
        # Interrupted as it reads the command, bash would take the rest of it for another.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_GIVE_UP):
                await bash.until(lambda: bash.started or bash.status is not None)
        await (bash.abort(_TIME_TO_GIVE_UP) if bash.started else bash.retire())

    async def _exit(self, code: int, duration: float) -> Exit:
        before, after = self._before, await self._measure()
        if before is None or after is None:
            return Exit(code, duration, Usage(), frozenset())
        seen = {
            Status.MEMORY_LIMIT: after.oom_kills > before.oom_kills,
            Status.PROCESS_LIMIT: after.refused_forks > before.refused_forks,
            Status.DISK_LIMIT: after.disk_full,
        }
        evidence = frozenset(status for status in seen if seen[status])
        return Exit(code, duration, self._since(after.cpu_time, after.peak_memory), evidence)

    def _exit_with_bash(self, ended: Exit, duration: float, *, stopped: bool) -> Exit:
        """The backend's evidence covers the life of the shell. Keep what may be this command's."""
        evidence = set(ended.evidence)
        if self._before and self._before.oom_kills and ended.exit_code != _KILLED:
            evidence.discard(Status.MEMORY_LIMIT)
        if self._before and self._before.refused_forks:
            evidence.discard(Status.PROCESS_LIMIT)
        usage = self._since(ended.usage.cpu_time, ended.usage.peak_memory)
        return Exit(_KILLED if stopped else ended.exit_code, duration, usage, frozenset(evidence))

    def _since(self, cpu_time: float | None, peak: int | None) -> Usage:
        """Only the shell's peak is kept, so a command's is known only when it sets a new one."""
        if (before := self._before) is None:
            return Usage()
        return Usage(
            None if cpu_time is None else max(cpu_time - before.cpu_time, 0.0),
            peak if peak and peak > (before.peak_memory or 0) else None,
        )

    async def _measure(self) -> Reading | None:
        """None once bash has gone."""
        with contextlib.suppress(HutchError):
            reading = await self._bash.process.measure()
            return None if self._bash.exit.done() else reading
        return None

    async def _cpu_time(self) -> float:
        now = await self._measure()
        return now.cpu_time - self._before.cpu_time if now and self._before else 0.0

    async def _hold_to_timeout(self) -> None:
        if limit := self._job.policy._limits.timeout:
            await asyncio.sleep(limit)
            self._execution.stop(Status.TIMEOUT)

    async def _hold_to_cpu_time(self) -> None:
        if limit := self._job.policy._limits.cpu_time:
            while (left := limit - await self._cpu_time()) > 0:
                await asyncio.sleep(max(left / _CORES, _SHORTEST_CPU_CHECK))
            self._execution.stop(Status.CPU_LIMIT)

    def _end(self) -> None:
        self._over.set()
        for chore in self._chores:
            chore.cancel()

    def _stop(self) -> None:
        reactor.settle(self._stopping, None)
        self._room.set()

    def _chore(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = reactor.background(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task
