"""A sandbox's operations, carried out by a server."""

import asyncio
import builtins
import socket
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Mapping,
)
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager

from hutch._backends.remote import messages, serialization
from hutch._backends.remote.client import REPLY_TIMEOUT, ClientLink
from hutch._backends.remote.process import RemoteProcess, measure
from hutch._client import replies
from hutch._client.channel import Exchange
from hutch._client.item_frames import frame_of, item_of
from hutch._client.relay import Relay
from hutch._model.backend import Listener, Serve
from hutch._model.error_text import quote
from hutch._model.errors import (
    BackendError,
    FileTooLargeError,
    PolicyError,
    SandboxClosedError,
)
from hutch._model.operations import Command, Entry, Item, Reading, Root
from hutch._model.policy import Policy, limits_of
from hutch._runtime import event_loop
from hutch._wire import framing
from hutch._wire.requests import Pack, Read, Remove, Stat

TIME_IN_QUEUE = 3600.0

_FILES_AT_ONCE = _STREAMS_AT_ONCE = 128
_LARGEST_LISTING = 64 * 2**20


class RemoteConnection:
    """`open_exchange` opened the sandbox, and stays open for the sandbox's lifetime."""

    def __init__(
        self, link: ClientLink, open_exchange: Exchange, opened: messages.Opened, asked: Policy
    ) -> None:
        self.workdir, self.tmpdir, self.shell = opened["workdir"], opened["tmpdir"], opened["shell"]
        self._link = link
        self._open_exchange = open_exchange
        self._asked = limits_of(asked)
        self._granted = limits_of(serialization.read_policy(opened["policy"]))
        self._variables: Mapping[str, str] = {}
        self._closed = self._lost = False
        self._files = asyncio.Semaphore(_FILES_AT_ONCE)
        self._streams = asyncio.Semaphore(_STREAMS_AT_ONCE)

    @property
    def alive(self) -> bool:
        return not (self._closed or self._lost or self._open_exchange.outcome.done())

    def set_variables(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    async def start(self, command: Command) -> RemoteProcess:
        # A default that the server has lowered is lowered for each command too.
        for name in ("timeout", "cpu_time"):
            if (own := getattr(command, name)) and own == getattr(self._asked, name):
                command = command._replace(**{name: min(own, getattr(self._granted, name) or own)})
        script, allowance = command.script, command.allowance
        fields = command._asdict() | {
            "env": {**self._variables, **command.env},
            "script": script and script._asdict() | {"content": len(script.content)},
            "allowance": allowance and allowance._asdict(),
            "deadline": command.deadline and command.deadline._asdict(),
        }
        with ExitStack() as unless_started:
            request: messages.Start = {"op": "start", "command": fields}
            exchange = unless_started.enter_context(self._exchanging(request))
            try:
                await self._send(exchange, framing.DATA, script.content if script else b"")
                await self._link.wait_accepted(exchange, TIME_IN_QUEUE)
            except asyncio.CancelledError:
                await self._link.cancel_and_wait(exchange)  # the command may be running already
                raise
            started = unless_started.pop_all()
        exchange.outcome.add_done_callback(lambda _: started.close())
        return RemoteProcess(
            self._link, exchange, self._open_exchange.number, command.timeout, self._lose
        )

    async def read(self, root: Root, path: str, limit: int | None) -> AsyncGenerator[bytes]:
        request: Read = {"op": "read", "root": root, "path": path, "limit": limit}
        async with self._on_files(request) as exchange:
            size = 0
            while frame := await self._link.receive(exchange):
                size += len(frame[1])
                if frame[0] != framing.DATA or not frame[1] or (limit is not None and size > limit):
                    raise framing.ProtocolError("more than the file")
                yield frame[1]
            self._link.outcome(exchange)

    async def pack(
        self, root: Root, path: str, *, exact: bool = False, leave_out: Collection[str] = ()
    ) -> AsyncGenerator[Item]:
        request = Pack(op="pack", root=root, path=path, exact=exact, leave_out=[*leave_out])
        async with self._on_files(request) as exchange:
            item: Item | None = None
            while frame := await self._link.receive(exchange):
                item = item_of(*frame, item, replies.entry)
                yield item
            self._link.outcome(exchange)

    async def unpack(self, root: Root, items: AsyncIterable[Item]) -> None:
        async with self._on_files({"op": "unpack", "root": root}) as exchange:
            async for item in items:
                if exchange.outcome.done():
                    break
                await self._send(exchange, *frame_of(item))
            exchange.end()
            await self._link.reply(exchange)

    async def stat(self, root: Root, path: str, *, follow: bool) -> Entry:
        request: Stat = {"op": "stat", "root": root, "path": path, "follow": follow}
        async with self._on_files(request) as exchange:
            return replies.entry(await self._link.reply(exchange))

    async def list(
        self, root: Root, path: str, depth: int | None, *, settle: bool = False
    ) -> builtins.list[Entry]:
        entries, size = [], 0
        request = messages.List(op="list", root=root, path=path, depth=depth, settle=settle)
        async with self._on_files(request) as exchange:
            while frame := await self._link.receive(exchange):
                if (size := size + len(frame[1])) > _LARGEST_LISTING:
                    raise FileTooLargeError(f"{quote(path)} holds too much to list; list a part")
                entries.append(replies.entry(framing.decode(frame[1])))
            self._link.outcome(exchange)
        return entries

    async def move(self, root: Root, path: str, to: str) -> None:
        async with self._on_files({"op": "move", "root": root, "path": path, "to": to}) as exchange:
            await self._link.reply(exchange)

    async def remove(self, root: Root, path: str, *, recursive: bool) -> None:
        request: Remove = {"op": "remove", "root": root, "path": path, "recursive": recursive}
        async with self._on_files(request) as exchange:
            await self._link.reply(exchange)

    async def measure(self, *, quick: bool = False) -> Reading:
        self._refuse_if_ended()
        return await measure(
            self._link, self._open_exchange.number, {"op": "measure", "quick": quick}
        )

    async def install(self, packages: tuple[str, ...]) -> None:
        with self._exchanging({"op": "install", "packages": packages}) as exchange:
            await self._link.reply(exchange)

    async def listen(self, serve: Serve) -> Listener:
        raise PolicyError("code on a server cannot connect back to its client; use functions=")

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[socket.socket]:
        await self._streams.acquire()
        with ExitStack() as held:
            held.callback(self._streams.release)
            exchange = held.enter_context(self._exchanging({"op": "connect", "port": port}))
            await self._link.wait_accepted(exchange, TIME_IN_QUEUE)
            relay = Relay(self._link, exchange)
            release = held.pop_all()
        relay.task.add_done_callback(lambda _: release.close())
        try:
            yield relay.socket
        finally:
            relay.let_go()

    async def reset(self) -> None:
        # Its next user would share an id with the last, who could then `connect` to it.
        raise BackendError("a sandbox on a server is not used again; start a new one")

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._open_exchange.put(framing.NOTIFY, framing.encode(messages.Close(do="close")))
        await event_loop.within(REPLY_TIMEOUT, self._open_exchange.outcome)

    async def forward_events(self, emit: Callable[..., Awaitable[None]]) -> None:
        while frame := await self._open_exchange.receive(untimed=True):
            with self._link.closing_on_protocol_error():
                kind, details = serialization.read_event(framing.decode(frame[1]))
            await emit(kind, **details)

    def _lose(self) -> None:
        self._lost = True

    def _refuse_if_ended(self) -> None:
        if self._closed:
            raise SandboxClosedError("the sandbox was closed; start a new one")
        if self._open_exchange.outcome.done():
            with self._link.closing_on_protocol_error():
                self._link.outcome(self._open_exchange)
                raise framing.ProtocolError("a sandbox that ended for no reason")

    def _exchanging(self, request: messages.SandboxRequest) -> AbstractContextManager[Exchange]:
        self._refuse_if_ended()
        return self._link.exchanging(request, self._open_exchange.number)

    @asynccontextmanager
    async def _on_files(self, request: messages.FileRequest) -> AsyncIterator[Exchange]:
        async with self._files:
            with self._exchanging(request) as exchange:
                yield exchange

    async def _send(self, exchange: Exchange, kind: int, data: bytes) -> None:
        for start in range(0, len(data), framing.CHUNK):
            try:
                async with asyncio.timeout(REPLY_TIMEOUT):
                    await exchange.send(kind, data[start : start + framing.CHUNK], untimed=True)
            except TimeoutError:
                raise framing.ProtocolError("it takes no more data") from None
