"""A guest in a worker: its streams, and the deadlines that the host keeps for it."""

import asyncio
import contextlib
import errno
import os
import socket
import sys
import time
from typing import Literal

from hutch._backends.wasm import workers
from hutch._backends.wasm.worker_protocol import KILLED, Ended, RunMessage, WorkerRequest
from hutch._client import replies
from hutch._model.errors import BackendError, PolicyError
from hutch._model.operations import Exit, Output, Reading, Stream
from hutch._model.result import Status, Usage
from hutch._runtime import event_loop, pause_aware_timer, resource_errors
from hutch._runtime.process_state import Descriptor
from hutch._wire import framing

_CHUNK = 2**16
_COMPILE_TIMEOUT = 120

_announced: set[str] = set()


class WasmProcess:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._worker: workers.Worker | None = None
        self._outputs: dict[Stream, Descriptor] = {}
        self._inputs: dict[str, Descriptor] = {}
        self._waiters: set[asyncio.Future[None]] = set()
        self._started: asyncio.Future[None] = self._loop.create_future()
        self.exit: asyncio.Future[Exit] = self._loop.create_future()
        self._exit_once_dead: Exit | None = None
        self._error: Exception | None = None
        self._deadline: pause_aware_timer.Timer | None = None
        self._usage_at_start: tuple[float, int] | None = None
        self._began = time.monotonic()

    async def start(self, request: WorkerRequest, source: bytes, timeout: float | None) -> None:
        """`read` raises if the program can never start. Meanwhile `kill` ends its compiling."""
        self._source, self._timeout = source, timeout
        theirs: list[int] = []
        try:
            theirs.extend(map(self._open, request.streams))
            worker = self._worker = workers.take(request.language)
            worker.listener = self._on_message
            self._arm(_COMPILE_TIMEOUT)
            worker.submit(request, theirs, None if request.digest else source)
            if "side" in request.streams:  # the caller's timer must not count compiling
                await self._started
        except BaseException as error:
            self.abandon(error if isinstance(error, Exception) else BackendError("cancelled"))
            if isinstance(error, OSError):
                raise resource_errors.cannot("start a WebAssembly guest", error) from error
            raise
        finally:
            for fd in theirs:
                os.close(fd)

    def _open(self, name: str) -> int:
        """Keep the host's end of a stream, and return the worker's."""
        if name == "side":
            ours, theirs = (end.detach() for end in socket.socketpair())
            self._inputs[name], self._outputs["side"] = Descriptor(ours), Descriptor(os.dup(ours))
        elif name == "stdin":
            theirs, ours = os.pipe()
            self._inputs[name] = Descriptor(ours)
        else:
            ours, theirs = os.pipe()
            self._outputs["stdout" if name == "stdout" else "stderr"] = Descriptor(ours)
        os.set_blocking(ours, False)
        return theirs

    async def read(self) -> Output | Exit:
        while self._outputs:
            if not self.exit.done():
                await self._wait(reading=list(self._outputs.values()))
            ended = self.exit.done()  # and so all that it wrote is in the pipes
            for stream, end in list(self._outputs.items()):
                try:
                    data = os.read(end.fileno(), _CHUNK)
                except BlockingIOError:
                    if not ended:
                        continue
                    data = b""
                except ConnectionError:
                    data = b""
                del self._outputs[stream]
                if data:
                    self._outputs[stream] = end  # last, so that no stream starves another
                    return Output(stream, data)
                end.close()
        ended_as = self.exit.result() if self.exit.done() else await asyncio.shield(self.exit)
        if self._error:
            raise self._error
        return ended_as

    async def write(self, data: bytes, stream: Literal["stdin", "side"] = "stdin") -> None:
        rest = memoryview(data)
        await asyncio.sleep(0)  # an endless source must not starve the event loop
        while rest and (end := self._inputs.get(stream)):
            try:
                rest = rest[os.write(end.fileno(), rest) :]
            except BlockingIOError:
                await self._wait(writing=[end])
            except ConnectionError:
                return

    async def _wait(
        self, reading: list[Descriptor] | None = None, writing: list[Descriptor] | None = None
    ) -> None:
        """Until one of them is ready, or the guest has ended."""
        ready: asyncio.Future[None] = self._loop.create_future()
        self._waiters.add(ready)
        for end in reading or ():
            self._loop.add_reader(end.fileno(), event_loop.settle, ready, None)
        for end in writing or ():
            self._loop.add_writer(end.fileno(), event_loop.settle, ready, None)
        try:
            await ready
        finally:
            self._waiters.discard(ready)
            for end in (*(reading or ()), *(writing or ())):
                self._forget(end)

    def _forget(self, end: Descriptor) -> None:
        if end.fileno() >= 0:
            self._loop.remove_reader(end.fileno())
            self._loop.remove_writer(end.fileno())

    def _close(self, end: Descriptor) -> None:
        self._forget(end)
        end.close()

    def close_stdin(self) -> None:
        if end := self._inputs.pop("stdin", None):
            self._close(end)

    def signal(self, number: int) -> None:
        """WebAssembly has no signal handlers."""
        self._stop(None, 128 + number)

    def kill(self) -> None:
        self._stop(None)

    def abandon(self, error: Exception) -> None:
        """Kill it, and make `read` raise `error`."""
        self._error = self._error or error
        if self._worker:
            self.kill()
        else:
            self._finish(Exit(KILLED, 0, Usage(), frozenset()))
        while self._outputs:
            self._close(self._outputs.popitem()[1])

    def resize(self, rows: int, columns: int) -> None:
        """It has no terminal."""

    def mark(self) -> None:
        """It can start no process."""

    def kill_unmarked(self) -> None:
        """It can start no process."""

    async def measure(self, *, brief: bool = False) -> Reading:
        usage = self.exit.result().usage if self.exit.done() else self._usage()
        memory, running = usage.peak_memory or 0, int(not self.exit.done())
        return Reading(usage.cpu_time or 0, memory * running, memory, running, 0, False, 0, 0)

    def _usage(self) -> Usage:
        from hutch._backends.wasm.usage_meter import used_since

        pid = self._worker.pid if self._worker else None
        return used_since(pid, *self._usage_at_start) if pid and self._usage_at_start else Usage()

    def _arm(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        if seconds is not None:
            self._deadline = pause_aware_timer.Timer(seconds, lambda: self._stop(Status.TIMEOUT))

    def _stop(self, why: Status | None, exit_code: int = KILLED) -> None:
        """Kill the worker: nothing else interrupts a guest that sleeps or blocks."""
        if self._worker and not self._exit_once_dead:
            evidence = frozenset([why] if why else [])
            self._exit_once_dead = Exit(exit_code, self._age(), self._usage(), evidence)
            self._worker.kill()

    def _age(self) -> float:
        return time.monotonic() - self._began

    def _on_message(self, message: RunMessage | None) -> None:
        assert self._worker
        if message is None:
            self._on_death(self._worker)
        elif not self._exit_once_dead:
            try:
                self._handle_message(self._worker, message)
            except framing.ProtocolError:
                self._stop(Status.SANDBOX_LOST)

    def _handle_message(self, worker: workers.Worker, message: RunMessage) -> None:
        if self._usage_at_start and message["say"] != "ended":
            raise framing.ProtocolError("its worker sent an unexpected message")
        match message["say"]:
            case "need":
                worker.send(framing.frame(framing.DATA, 0, self._source))
            case "announce":
                self._arm(None)
                _announce(message["message"])
            case "refused" | "failed":
                kind = PolicyError if message["say"] == "refused" else BackendError
                self._error = kind(message["message"])
                worker.set_idle()
                self._finish(Exit(KILLED, 0, Usage(), frozenset()))
            case "started":
                self._usage_at_start = message["cpu_time"], message["memory"]
                self._began = time.monotonic()
                self._arm(self._timeout and self._timeout + pause_aware_timer.GRACE)
                event_loop.settle(self._started, None)
            case "ended":
                self._on_ended(worker, message)
            case say:
                raise framing.unknown("message", say)

    def _on_ended(self, worker: workers.Worker, message: Ended) -> None:
        ended = replies.exit(message)
        if message["host_is_full"]:  # which must not be reported as the code's failure
            full = OSError(errno.ENOSPC, framing.HOST_IS_FULL)
            self._error = resource_errors.cannot("finish the run", full)
        if message["last"]:
            self._exit_once_dead = ended
            worker.kill()
        else:
            worker.set_idle()
            self._finish(ended)

    def _on_death(self, worker: workers.Worker) -> None:
        if not self._exit_once_dead:
            stderr = worker.template.stderr_tail()
            # Without the exception's message, which may quote the code.
            frames = [line for line in stderr.splitlines() if line.startswith("  File ")]
            event_loop.log.warning("%s", "\n".join(["a WebAssembly worker died", *frames]))
            if worker.pid is None:
                cause = stderr.rpartition("\n")[2] or "something killed it; try again"
                self._error = BackendError(f"a WebAssembly worker could not start: {cause}")
        lost = Exit(KILLED, self._age(), Usage(), frozenset([Status.SANDBOX_LOST]))
        self._finish(self._exit_once_dead or lost)

    def _finish(self, ended: Exit) -> None:
        self._worker = None
        self._arm(None)
        while self._inputs:
            self._close(self._inputs.popitem()[1])
        event_loop.settle(self.exit, ended)
        for waiter in (self._started, *self._waiters):
            event_loop.settle(waiter, None)


def _announce(message: str) -> None:
    if message not in _announced and sys.stderr:
        _announced.add(message)
        with contextlib.suppress(OSError, ValueError):
            print(f"hutch: {message}", file=sys.stderr, flush=True)
