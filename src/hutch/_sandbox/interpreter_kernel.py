"""The process that runs an interpreter's cells, from its start to its end."""

import asyncio
import marshal
import os
import sys
from functools import cache
from typing import Literal, NamedTuple, Protocol, Self

from hutch._backends import reactor
from hutch._backends.interface import Connection, Process
from hutch._model.operations import Command, Exit, Output, Script
from hutch._sandbox.core import Core
from hutch._sandbox.execution import StreamName
from hutch._sandbox.functions_calls import Calls, provide
from hutch._sandbox.functions_wire import Message, Reader, encode, guest_source
from hutch._sandbox.gauge import Gauge

MAX_RICH = 16 * 2**20
"""The most that one cell's outputs hold together."""

_SHORT_REPORT = 2**16
_LONGEST_REPORT = 2 * MAX_RICH


class Kind(NamedTuple):
    program: str
    script: str
    orders: Literal["stdin", "side"]
    """Python's forks share its side channel, so it could not wait there for orders."""
    display: str | None = None


KINDS = {
    "python": Kind("python", "python_kernel.py", "stdin", "python_display.py"),
    "node": Kind("node", "node_kernel.cjs", "side"),
}


@cache
def _script(kind: Kind) -> bytes:
    """Compiling is half of Python's start, so a Python of the host's own build is spared it."""
    source = guest_source(kind.script)
    if kind.program != "python":
        return source.encode()
    compiled = marshal.dumps(compile(source, "<hutch>", "exec", optimize=2))
    return (
        "import marshal, sys\n"
        f"if sys.version == {sys.version!r}: exec(marshal.loads({compiled!r}))\n"
        f"else: exec(compile({source!r}, '<hutch>', 'exec'))\n"
    ).encode()


class Audience(Protocol):
    async def hear(self, stream: StreamName, data: bytes) -> None: ...

    def note(self, message: Message) -> None: ...

    def kernel_ended(self) -> None: ...


class Kernel:
    """What it prints while it has no `audience` is dropped."""

    def __init__(self, core: Core, process: Process, kind: Kind) -> None:
        functions = core.setup.functions
        self.process = process
        self.calls = Calls(functions, core.function_slots, process) if functions else None
        self.audience: Audience | None = None
        self.ready = False
        self.cells = 0
        self._kind = kind
        self._reader = Reader(
            _SHORT_REPORT + (functions.max_size if functions else 0), _LONGEST_REPORT
        )
        self._greeting = b""
        if kind.display:
            setup = {"functions": bool(functions), "display": guest_source(kind.display)}
            self._greeting = encode(setup)
        self.exit = reactor.background(self._listen())
        self.exit.add_done_callback(self._on_exit)
        self.gauge = Gauge(process, self.exit)

    @classmethod
    async def start(cls, core: Core, connection: Connection, language: str) -> Self:
        kind, env = KINDS[language], core.policy.env
        path = f"{connection.tmpdir}/hutch-{os.urandom(4).hex()}/{kind.script}"
        command = Command(
            (kind.program, path),
            connection.workdir,
            await provide(connection, core.setup.functions, env) if core.setup.functions else env,
            stdin=kind.orders == "stdin",
            script=Script(f"{language} interpreter", path, _script(kind), temporary=True),
            side=True,
        )
        return cls(core, await connection.start(command), kind)

    async def submit(self, order: bytes) -> None:
        order, self._greeting = self._greeting + order, b""
        if self.calls and self._kind.orders == "side":
            await self.calls.write(order)
        else:
            await self.process.write(order, self._kind.orders)

    async def kill(self) -> None:
        self.process.kill()
        await reactor.within(None, self.exit)

    async def _listen(self) -> Exit:
        while isinstance(item := await self.process.read(), Output):
            if item.stream == "side":
                await self._reader.feed(item.data, self._route)
            elif self.audience:
                await self.audience.hear(item.stream, item.data)
        return item

    def _route(self, message: Message, size: int) -> None:
        if self.calls and "call" in message:
            self.calls.take(message, size)
            return
        self.ready |= message.get("say") == "ready"
        if self.audience:
            self.audience.note(message)

    def _on_exit(self, _: asyncio.Task[Exit]) -> None:
        if self.calls:
            self.calls.give_up()
        if self.audience:
            self.audience.kernel_ended()
