"""Worker processes, each with an event loop and warm sandboxes of its own.

They are not `multiprocessing`'s, which would import the caller's main module again or fork its
threads. Both ends are hutch's, so pickles are safe here: nothing from a sandbox is unpickled.
"""

import asyncio
import contextlib
import io
import itertools
import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import AsyncIterator
from types import FunctionType
from typing import Any

from hutch._batch.jobs import JobRequest, JobResult
from hutch._model.errors import BackendError
from hutch._model.languages import languages, register_language
from hutch._runtime import event_loop
from hutch._runtime.process_state import closed_on_fork
from hutch._runtime.stderr_log import prefix_warnings
from hutch._runtime.sync_bridge import wait_for

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from hutch._batch.workers import main; main()"
_HEADER = struct.Struct("!QQ")  # the request's number, and the size of what follows
_SHARED_PACKAGES = ("hutch", "builtins", "pathlib")


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | FunctionType)
        if is_code and value.__module__.partition(".")[0] not in _SHARED_PACKAGES:
            raise pickle.PicklingError
        return NotImplemented


def pack(request: JobRequest) -> bytes | None:
    """None if it holds a function or an object of the caller's, which must stay in its process."""
    if request.options.keys() & {"on_stdout", "on_stderr", "functions"}:
        return None
    packed = io.BytesIO()
    try:
        _PlainPickler(packed).dump(request)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None
    return packed.getvalue()


class Worker:
    """The caller's side. The process ends when its socket closes, and its sandboxes with it."""

    def __init__(self) -> None:
        self.alive = True
        self.load = 0
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self._writer: asyncio.Future[asyncio.StreamWriter] = event_loop.loop().create_future()
        self._task = event_loop.background(self._run_process())

    async def run(self, packed: bytes) -> JobResult:
        number = next(self._numbers)
        reply = self._waiting[number] = event_loop.loop().create_future()
        self.load += 1
        try:
            await self._started_or(reply)
            if not reply.done():
                _send(self._writer.result(), number, packed)
            answer: JobResult | Exception = pickle.loads(await reply)
        finally:
            self.load -= 1
            del self._waiting[number]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self) -> None:
        await self._started_or(self._task)
        if self._writer.done():
            self._writer.result().transport.abort()
        await event_loop.within(None, self._task)

    async def _started_or(self, other: asyncio.Future[Any]) -> None:
        if not self._writer.done():
            await event_loop.first_of(self._writer, other)

    async def _run_process(self) -> None:
        process, why = None, "it died"
        try:
            ours, theirs = map(closed_on_fork, socket.socketpair())
            with theirs:
                process = await event_loop.in_thread(_spawn, theirs)
            reader, writer = await asyncio.open_connection(sock=ours)
            with contextlib.closing(writer):
                _send(writer, 0, pickle.dumps(languages()))
                self._writer.set_result(writer)
                async for number, payload in _frames(reader):
                    if reply := self._waiting.get(number):
                        event_loop.settle(reply, payload)
        except OSError as error:
            why = str(error)
        finally:
            self.alive = False
            for reply in self._waiting.values():
                problem = f"a worker process failed ({why}); the host may be short of memory"
                event_loop.settle(reply, None, BackendError(problem))
            if process:
                await event_loop.in_thread(process.wait)


def _spawn(channel: socket.socket) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-c", _BOOT, *map(os.fspath, sys.path)]
    # In a session of its own, so that Ctrl-C is the caller's to act on.
    return subprocess.Popen(
        command, stdin=channel.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
    )


def _send(writer: asyncio.StreamWriter, number: int, payload: bytes) -> None:
    """No drain is needed: each slot has at most one frame in flight."""
    writer.write(_HEADER.pack(number, len(payload)) + payload)


async def _frames(reader: asyncio.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
            yield number, await reader.readexactly(size)


def main() -> None:
    prefix_warnings()
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a child of this would hold the channel open
    wait_for(_serve(channel))
    os._exit(0)


async def _serve(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)

    async def answer(number: int, payload: bytes) -> None:
        try:
            found = await pickle.loads(payload).execute()
        except Exception as error:
            found = error
        _send(writer, number, pack_result(found))

    async for number, payload in _frames(reader):
        if number:
            event_loop.background(answer(number, payload))
        else:
            for language in pickle.loads(payload):
                register_language(language)


def pack_result(found: JobResult | Exception) -> bytes:
    """Not every library's exception survives pickling."""
    if isinstance(found, Exception):
        try:
            pickle.loads(pickle.dumps(found))
        except Exception:
            found = BackendError(f"{type(found).__name__}: {found}")
    return pickle.dumps(found)
