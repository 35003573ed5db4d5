"""Answering the calls that one process makes to the host's functions."""

import asyncio
import inspect
import json
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import cache, partial
from typing import Any

from hutch._backends import reactor
from hutch._backends.interface import Connection, Process
from hutch._model.errors import PathError
from hutch._model.operations import Entry
from hutch._model.spelling import quote
from hutch._sandbox.functions import HostFunctions, describe_function
from hutch._sandbox.functions_clock import Waiting
from hutch._sandbox.functions_wire import Message, Reader, encode, guest_source

AT_ONCE = 16
"""How many functions run at a time for one sandbox. The `host` modules queue the rest."""

_MOST_PENDING = 4 * AT_ONCE  # only code that goes round those modules gets here
_LONGEST_ID = 64
_LONGEST_MESSAGE = 10_000
_FOLDER = "hutch-host"

_slots: weakref.WeakKeyDictionary[Connection, asyncio.Semaphore] = weakref.WeakKeyDictionary()


async def provide(
    connection: Connection, functions: HostFunctions, env: Mapping[str, str]
) -> dict[str, str]:
    """Write the `host` modules, which the code may have removed, and add them to `env`."""
    folder = f"{connection.tmpdir}/{_FOLDER}"
    added = {"PYTHONPATH": (folder, ":"), "NODE_PATH": (folder, ":")}
    try:
        await connection.unpack((connection.tmpdir,), _modules(functions))
        added["NODE_OPTIONS"] = (f"--require {json.dumps(folder + '/host.js')}", " ")
    except (OSError, PathError) as error:  # the code's doing, so its import fails
        reactor.log.debug("the host modules could not be written: %s", error)
    joined = {
        name: separator.join(filter(None, [value, env.get(name)]))
        for name, (value, separator) in added.items()
    }
    return {**env, **joined}


async def _modules(functions: HostFunctions) -> AsyncIterator[Entry | bytes]:
    described = {name: describe_function(name, each) for name, each in functions.items()}
    settings = {"functions": described, "max_size": functions.max_size, "at_once": AT_ONCE}
    # Node finds a module's names for `import` by reading its text.
    exports = "".join(f"exports.{name} = offer({json.dumps(name)});\n" for name in functions)
    sources = {
        "host.py": f"{guest_source('python_host.py')}\n_offer(**{settings!a})\n",
        "host.js": f"{guest_source('node_host.js')}\nconfigure({json.dumps(settings)});\n{exports}",
    }
    for name, source in sources.items():
        content = source.encode()
        yield Entry(f"{_FOLDER}/{name}", "file", len(content))
        yield content


class _Failure(Exception):
    """All that the code learns of an error: a name and a message."""


class Calls:
    def __init__(self, functions: HostFunctions, connection: Connection, process: Process) -> None:
        self.waiting = Waiting(functions.max_wait)
        self._functions = functions
        self._process = process
        self._slots = _slots.setdefault(connection, asyncio.Semaphore(AT_ONCE))
        self._reader = Reader(2 * functions.max_size + 2**10)
        self._writing = asyncio.Lock()
        self._pending: set[asyncio.Task[None]] = set()
        self._answering: set[asyncio.Task[Any]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._left = 0

    def allow(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """A command or a cell begins. Async functions run on its caller's `loop`."""
        self._left, self._loop = self._functions.max_calls, loop

    def give_up(self) -> None:
        """Cancel the calls under way. A blocking function that has begun runs to its end."""
        for task in self._answering:
            task.cancel()

    async def hear(self, data: bytes) -> None:
        async for message, size in self._reader.feed(data):
            self.take(message, size)

    def take(self, message: Message, size: int) -> None:
        call = message.get("call")
        if (
            isinstance(call, str)
            and len(call) <= _LONGEST_ID
            and len(self._pending) < _MOST_PENDING
        ):
            answer = reactor.background(self._answer(message, size))
            self._answering.add(answer)
            answer.add_done_callback(self._answering.discard)
            reply = reactor.background(self._reply(call, answer))
            self._pending.add(reply)
            reply.add_done_callback(self._pending.discard)

    async def write(self, line: bytes) -> None:
        async with self._writing:
            await self._process.write(line, "side")

    async def _reply(self, call: str, answer: asyncio.Task[bytes]) -> None:
        try:
            line = await answer
        except asyncio.CancelledError:
            line = encode({"call": call, "error": "HostError", "message": "the call was cancelled"})
        except _Failure as failure:
            name, text = failure.args
            line = encode({"call": call, "error": name, "message": text[:_LONGEST_MESSAGE]})
        await self.write(line)

    async def _answer(self, message: Message, size: int) -> bytes:
        name, limit = message.get("name"), self._functions.max_size
        call = self._admit(name, message.get("args"), message.get("kwargs"), size)
        with self.waiting:
            value = await self._run(call)
        try:
            line = encode({"call": message["call"], "value": value})
        except (TypeError, ValueError, RecursionError) as error:
            raise _Failure("HostError", f"the result of {name} is not JSON: {error}") from None
        if len(line) > limit:
            raise _Failure("HostError", f"the result of {name} is over {limit} bytes; ask for less")
        return line

    def _admit(self, name: object, args: object, kwargs: object, size: int) -> "partial[Any]":
        functions = self._functions
        self._left -= 1
        if self._left < 0:
            problem = f"one command or cell may make only {functions.max_calls} calls to the host"
        elif not isinstance(name, str) or name not in functions:
            problem = f"the host has no function {quote(name if isinstance(name, str) else '')}"
        elif size > functions.max_size:
            problem = f"the arguments of {name} are over {functions.max_size} bytes; send less"
        elif not isinstance(args, list) or not isinstance(kwargs, dict):
            problem = f"the call of {name} has no arguments"
        else:
            return partial(functions[name], *args, **kwargs)
        raise _Failure("HostError", problem)

    async def _run(self, call: "partial[Any]") -> Any:
        await self._slots.acquire()
        if inspect.iscoroutinefunction(call):
            try:
                return await self._await(_guarded(call))
            finally:
                self._slots.release()
        # A thread cannot be cancelled, so it keeps its slot until it ends.
        thread = reactor.background(reactor.in_thread(_guarded, call))
        thread.add_done_callback(lambda _: self._slots.release())
        value = await asyncio.shield(thread)
        return await self._await(value) if inspect.isawaitable(value) else value

    async def _await(self, work: Awaitable[Any]) -> Any:
        loop = self._loop if self._loop and self._loop.is_running() else _spare_loop(os.getpid())
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_awaited(work), loop))


def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except BaseException as error:
        raise _failure(error) from None


async def _awaited(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except (Exception, SystemExit) as error:
        raise _failure(error) from None


def _failure(error: BaseException) -> _Failure:
    reactor.log.debug("a host function raised", exc_info=error)
    try:
        return _Failure(type(error).__name__, str(error))
    except Exception:
        return _Failure(type(error).__name__, "")


@cache
def _spare_loop(pid: int) -> asyncio.AbstractEventLoop:
    """For a caller that has no loop. On hutch's own, a function could hold up every deadline."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="hutch-functions", daemon=True).start()
    return loop
