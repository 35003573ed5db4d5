"""One client's link. Each request is a task, which ends when the client gives it up or dies."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from hutch._backends import reactor
from hutch._backends.guest.channel import Message
from hutch._backends.guest.replies import field
from hutch._backends.interface import Connection, Process
from hutch._backends.leases import Lease
from hutch._backends.remote import forms
from hutch._backends.remote.link import VERSION, Link
from hutch._guest import wire
from hutch._model.errors import BackendUnavailableError, PolicyError, SandboxClosedError
from hutch._model.operations import Spec
from hutch._model.result import decide_status
from hutch._model.security import Security
from hutch._sandbox.options import parse_setup
from hutch._sandbox.ports import refuse_shared_loopback
from hutch._server.link import commands, files, requests
from hutch._server.link.commands import LinkExchange
from hutch._server.service import Kept, Service
from hutch._server.traffic import Transfer

_MOST_EXCHANGES = 2**16
_READS = ("read", "pack", "list")
_READS_BEGUN_AT_ONCE = 16
_ENDED_REMEMBERED = 16  # a shell or an interpreter asks what one that has just died had used


class _Held(NamedTuple):
    """A sandbox as this link has it."""

    kept: Kept
    detached: bool
    processes: dict[int, Process]
    ended: deque[int]


class Visit(Link):
    def __init__(
        self, service: Service, send: Callable[[bytes], Awaitable[object]], transfer: Transfer
    ) -> None:
        async def counted(message: bytes) -> None:
            await send(message)
            self._replies.hold(transfer, self._unsent)

        super().__init__(counted)
        self._transfer = transfer
        self._replies = transfer.traffic.replies
        self._turns_to_read = asyncio.Semaphore(_READS_BEGUN_AT_ONCE)
        self._reads_begun: set[int] = set()
        """Those that have a turn, which lasts until their first frame."""
        self._service = service
        self._ceiling = service.ceiling
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._listeners: dict[int, Callable[[Message], object]] = {}
        self._held: dict[int, _Held] = {}

    def put(self, kind: int, number: int, payload: bytes | memoryview, *, urgent: bool) -> None:
        super().put(kind, number, payload, urgent=urgent)
        self._replies.hold(self._transfer, self._unsent)
        if number in self._reads_begun:
            self._reads_begun.remove(number)
            self._turns_to_read.release()

    def lose(self, reason: str) -> None:
        reactor.log.warning("a client was dropped: %s", reason.replace("its guest", "it"))
        self.end()

    def end(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self._tasks.clear()
        super().end()

    async def dispatch(self, kind: int, number: int, payload: bytes) -> None:
        exchange = self.exchanges.get(number)
        if kind == wire.REQUEST:
            if exchange or len(self.exchanges) >= _MOST_EXCHANGES:
                raise wire.ProtocolError("it sent a request out of turn")
            request = wire.decode(payload)
            self.exchanges[number] = exchange = LinkExchange(self, number)
            exchange.overdraft = 2 * wire.CHUNK
            self._tasks[number] = reactor.background(self._answer(exchange, request))
        elif exchange and kind == wire.NOTE:
            # A turn for the tasks, so that input which came before this is passed on before it.
            await asyncio.sleep(0)
            self._hear(number, wire.decode(payload))
        elif exchange:
            exchange.deliver(kind, payload)

    def _hear(self, number: int, note: Message) -> None:
        if note.get("do") == "abandon":
            if task := self._tasks.pop(number, None):
                task.cancel()
        elif listener := self._listeners.get(number):
            try:
                listener(note)
            except PolicyError:
                raise wire.ProtocolError("it sent a bad note") from None

    async def _answer(self, exchange: LinkExchange, request: Message) -> None:
        kind, number = wire.FAILURE, exchange.number
        try:
            kind, payload = wire.REPLY, wire.encode(await self._carry_out(exchange, request))
        except asyncio.CancelledError:
            payload = wire.encode({"type": "BackendError", "message": "it was given up"})
        except wire.ProtocolError as error:
            self.lose(str(error))
            return
        except Exception as error:
            payload = wire.encode(self._service.report(error))
        for table in (self._tasks, self._listeners, self._held):
            table.pop(number, None)
        if self.exchanges.pop(number, None):
            exchange.conclude(None)
            self.put(kind, number, payload, urgent=False)

    async def _carry_out(self, exchange: LinkExchange, request: Message) -> Message:
        match op := field(request, "op", str):
            case "hello":
                return self._hello(request)
            case "check":
                wishes = requests.Wishes.read(request)
                options = self._fit(wishes)
                setup = parse_setup(
                    options, (), single_use=wishes.single_use, language=wishes.language
                )
                return {"gaps": await self._gaps(setup.spec)}
            case "find":
                core = self._service.find(requests.Named.read(request).id).core
                described = {"metadata": core.metadata, "policy": forms.write_policy(core.policy)}
                return described | {"gaps": await self._gaps(core.setup.spec)}
            case "open":
                return await self._open(exchange, requests.Opening.read(request))
            case "join":
                kept = self._service.find(requests.Named.read(request).id)
                return await self._hold(exchange, kept, detached=True, tell=False)
        if (held := self._held.get(field(request, "sandbox", int))) is None:
            raise SandboxClosedError("the sandbox has ended on the server; start a new one")
        with held.kept.call():
            async with held.kept.core.use(as_activity=op != "measure") as connection:
                return await self._operate(op, held, connection, exchange, request)

    def _hello(self, request: Message) -> Message:
        if request.get("version") != VERSION:
            raise BackendUnavailableError(
                f"it speaks version {VERSION} of the link; install the same hutch on both sides"
            )
        backend, workers = self._ceiling.backend, self._service.settings.concurrency
        return {"isolation": backend.isolation, "workers": workers}

    def _fit(self, wishes: requests.Wishes) -> dict[str, Any]:
        if wishes.given.keys() & {"files", "directories"}:
            raise PolicyError("a link's files are written once the sandbox is open")
        return self._ceiling.fit(wishes.given, wishes.defaults)

    async def _gaps(self, spec: Spec) -> dict[str, str]:
        gaps = dict(await self._ceiling.backend.check(spec))
        if spec.policy.security != Security():
            gaps.setdefault("security", "the server's operator has changed it; leave it out")
        return gaps

    async def _open(self, exchange: LinkExchange, opening: requests.Opening) -> Message:
        options, tell = self._fit(opening), opening.lease.emit
        lease = Lease(**vars(opening.lease))._replace(emit=None)
        if opening.single_use:
            async with self._service.lend(options, opening.language) as kept:
                return await self._hold(exchange, kept, detached=False, tell=tell)
        kept = await self._service.keep(options, lease)
        try:
            return await self._hold(exchange, kept, detached=lease.detach, tell=tell)
        finally:
            if not (lease.detach and self.ended):
                await kept.core.close()

    async def _hold(
        self, exchange: LinkExchange, kept: Kept, *, detached: bool, tell: bool
    ) -> Message:
        """Lasts as long as the sandbox, and fails with the reason why that ended."""
        core = kept.core
        async with core.use() as connection:
            places = {name: getattr(connection, name) for name in ("workdir", "tmpdir", "shell")}
        self._held[exchange.number] = _Held(kept, detached, {}, deque())
        self._listeners[exchange.number] = lambda _: core.expire("closed")
        if tell:
            core.listener = lambda event: exchange.send(
                wire.ENTRY, wire.encode(event), patient=True
            )
        await _accept(exchange, places | {"policy": forms.write_policy(core.policy)})
        await reactor.within(None, kept.ended)
        async with core.use():
            raise AssertionError("a sandbox that has ended refuses to be used")

    async def _operate(
        self, op: str, held: _Held, connection: Connection, exchange: LinkExchange, request: Message
    ) -> Message:
        if op in _READS:
            await self._wait_for_room(exchange)
        if op in files.OPERATIONS:
            return await files.operate(connection, exchange, op, requests.OnFiles.read(request))
        match op:
            case "start":
                order = requests.Order.read(request.get("command"))
                return await self._run(held, connection, exchange, order)
            case "measure":
                asked = requests.Measuring.read(request)
                if process := held.processes.get(asked.command or 0):
                    return (await process.measure(brief=asked.quick))._asdict()
                return (await connection.measure(quick=asked.quick))._asdict()
            case "install":  # what the operator has named is there already
                self._ceiling.check_packages(field(request, "packages", list))
            case "connect":
                refuse_shared_loopback(held.kept.core)
                async with connection.connect(requests.Connecting.read(request).port) as sock:
                    with sock:
                        let_go = asyncio.Event()
                        self._listeners[exchange.number] = lambda _: let_go.set()
                        await _accept(exchange, {})
                        await files.splice(sock, exchange, let_go)
            case _:
                raise PolicyError("the server does not know that operation; upgrade its hutch")
        return {}

    async def _wait_for_room(self, exchange: LinkExchange) -> None:
        """A few at a time, or all would find room before any had taken it."""
        await self._turns_to_read.acquire()
        self._reads_begun.add(exchange.number)
        await self.keep_pace()
        await self._replies.wait_for_room()

    async def _run(
        self, held: _Held, connection: Connection, exchange: LinkExchange, order: requests.Order
    ) -> Message:
        core, service, number = held.kept.core, self._service, exchange.number
        single_use = core.setup.spec.single_use
        content = await commands.receive_script(
            exchange, order.script.content if order.script else 0
        )
        command = self._ceiling.fit_command(
            order.command(content), core.policy, single_use=single_use
        )
        needs_client = command.side or command.terminal or command.allowance
        async with AsyncExitStack() as holding:
            if command.timeout:
                holding.enter_context(service.working())
            if command.allowance:
                await holding.enter_async_context(held.kept.compiling)
            if single_use:
                await holding.enter_async_context(service.workers.place(admitted=True))
            held.processes[number] = process = await connection.start(command)
            holding.callback(_forget_older, held, number)
            running = commands.Running(process, exchange, on_terminal=bool(command.terminal))
            self._listeners[number] = lambda note: running.steer(requests.Steering.read(note))
            await _accept(exchange, {})
            ended = await running.relay(lambda: held.detached and self.ended and not needs_client)
        service.metrics.count_command(
            decide_status(ended.exit_code, ended.evidence), ended.duration
        )
        return forms.write_exit(ended) | {"alive": connection.alive}


async def _accept(exchange: LinkExchange, message: Message) -> None:
    """The first frame of an exchange that lasts. The window is open, so this does not wait."""
    await exchange.send(wire.ENTRY, wire.encode(message))


def _forget_older(held: _Held, number: int) -> None:
    held.ended.append(number)
    if len(held.ended) > _ENDED_REMEMBERED:
        held.processes.pop(held.ended.popleft(), None)
