"""A command that runs on in the background."""

import asyncio
import contextlib
import math
import signal
from collections.abc import Callable
from typing import Unpack

from hutch._model import backend
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.limits import UNLIMITED
from hutch._model.policy import limits_of
from hutch._model.result import Result, Status
from hutch._runtime import event_loop
from hutch._sandbox import facade
from hutch._sandbox.exec.options import CommandOptions, StreamName, parse_job
from hutch._sandbox.exec.output import Unread
from hutch._sandbox.exec.programs import CommandLine, parse_command_line
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.options import Content, to_bytes
from hutch._sandbox.run import execute


async def spawn(
    core: Core, command: CommandLine, **options: Unpack[CommandOptions]
) -> "ProcessCore":
    """Start a command and return at once. It has no timeout unless it is given one."""
    if options.get("timeout") is None:
        options["timeout"] = UNLIMITED
    await core.start()
    spawned = ProcessCore(core, command, options)
    await until_begun(spawned.begun, spawned.task)
    return spawned


async def until_begun(begun: asyncio.Future[None], task: asyncio.Task[Result]) -> None:
    """Raises what kept the command of `task` from beginning. A cancellation ends it."""
    try:
        await event_loop.first_of(begun, task)
    except asyncio.CancelledError:
        await event_loop.cancel_and_wait(task)
        raise
    if not begun.done():
        task.result()


def _parse_timeout(timeout: object) -> float | None:
    if timeout is None or timeout is UNLIMITED:
        return None
    if not isinstance(timeout, int | float) or math.isnan(timeout):
        raise PolicyError(f"timeout={quote(timeout)} must be a number of seconds")
    return timeout


class ProcessCore:
    def __init__(self, core: Core, command: CommandLine, options: CommandOptions) -> None:
        job = parse_job(parse_command_line(command), core.policy, options)
        self._callbacks = job.listener
        self._unread = Unread(limits_of(job.policy).max_output)
        self._changed = asyncio.Event()
        self._writing = asyncio.Lock()
        self.begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        job = job._replace(listener=self._receive, on_start=self._on_start)
        self.task = event_loop.background(execute(core, job))
        self.task.add_done_callback(lambda _: self._changed.set())

    async def discard(self) -> None:
        """For a process that no caller will get. Unlike `kill`, it does not wait for callbacks."""
        await event_loop.cancel_and_wait(self.task)

    def _on_start(self, process: backend.Process, stop: Callable[[Status], None]) -> None:
        self._process, self._stop = process, stop
        self.begun.set_result(None)

    async def _receive(self, stream: StreamName, text: str, data: bytes) -> None:
        self._unread.add(text)
        self._changed.set()
        if self._callbacks:
            await self._callbacks(stream, text, data)

    async def read(self, timeout: float | None = None) -> str:
        """Return what it wrote to either stream since the last read, waiting until there is some.

        Returns "" if `timeout` runs out or it has ended. Only the latest `max_output` is kept.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_parse_timeout(timeout)):
                while not self._unread and not self.task.done():
                    self._changed.clear()
                    await self._changed.wait()
        if not self._unread and self.task.done():
            self.task.result()
        return self._unread.take()

    async def write(self, data: Content) -> None:
        """Write to its standard input. Once it has ended, the data is dropped."""
        if not isinstance(data, Content):
            raise PolicyError(f"{quote(data)} must be text or bytes")
        async with self._writing:
            await self._process.write(to_bytes(data))

    async def close_stdin(self) -> None:
        async with self._writing:
            self._process.close_stdin()

    async def poll(self) -> Result | None:
        """Return its result, or None while it runs."""
        return self.task.result() if self.task.done() else None

    async def signal(self, number: int) -> None:
        """Send a signal to its process group."""
        if not isinstance(number, int) or not 0 < number < signal.NSIG:
            raise PolicyError(f"{quote(number)} is not a signal; use one like signal.SIGTERM")
        self._process.signal(int(number))

    async def kill(self) -> None:
        """End it and all that it started, and wait for that. Its status is then `cancelled`."""
        self._stop(Status.CANCELLED)
        await event_loop.within(None, self.task)

    async def wait(self, timeout: float | None = None) -> Result:
        """Return its result. Raises `TimeoutError`, and leaves it running, after `timeout`."""
        if not await event_loop.within(_parse_timeout(timeout), self.task):
            raise TimeoutError(f"the command is still running after {timeout} s; kill() ends it")
        return self.task.result()


class Process(facade.Facade[ProcessCore]):
    """A command that `Sandbox.spawn` started."""

    read = facade.blocking(ProcessCore.read)
    write = facade.blocking(ProcessCore.write)
    close_stdin = facade.blocking(ProcessCore.close_stdin)
    poll = facade.blocking(ProcessCore.poll)
    signal = facade.blocking(ProcessCore.signal)
    kill = facade.blocking(ProcessCore.kill)
    wait = facade.blocking(ProcessCore.wait)


class AsyncProcess(facade.Facade[ProcessCore]):
    """`Process`, to be awaited."""

    read = facade.awaitable(ProcessCore.read)
    write = facade.awaitable(ProcessCore.write)
    close_stdin = facade.awaitable(ProcessCore.close_stdin)
    poll = facade.awaitable(ProcessCore.poll)
    signal = facade.awaitable(ProcessCore.signal)
    kill = facade.awaitable(ProcessCore.kill)
    wait = facade.awaitable(ProcessCore.wait)
