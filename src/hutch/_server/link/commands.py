"""A command that a link has started: its input, its output, and process control."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress

from hutch._backends.remote import serialization
from hutch._client.channel import Exchange
from hutch._client.process_control import STREAMS
from hutch._model.backend import Process
from hutch._model.deadlines import DeadlineReport
from hutch._model.errors import HutchError, PolicyError
from hutch._model.operations import Exit, Output
from hutch._model.optional_protocols import EnforcesDeadlines, optional
from hutch._runtime import event_loop
from hutch._server.link.requests import ControlMessage
from hutch._wire import framing

_KINDS = {stream: kind for kind, stream in STREAMS.items()}


async def receive_script(exchange: Exchange, size: int) -> bytes:
    content = bytearray()
    while len(content) < size and (frame := await exchange.receive()):
        content += frame[1]
    if len(content) != size:
        raise PolicyError("the script is not as long as was said")
    return bytes(content)


class RunningCommand:
    def __init__(self, process: Process, exchange: Exchange, *, on_terminal: bool) -> None:
        self._process = process
        self._exchange = exchange
        self._on_terminal = on_terminal
        self._stdin_write: asyncio.Timeout | None = None
        self._stale = 0

    async def relay(self, keeps_running: Callable[[], bool]) -> Exit:
        """Cancelling this ends the command, unless it `keeps_running` without its client."""
        process, feeding = self._process, event_loop.background(self._feed())
        try:
            while isinstance(item := await process.read(), Output):
                await self._exchange.send(_KINDS[item.stream], item.data, untimed=True)
            return item
        except asyncio.CancelledError:
            if keeps_running():
                event_loop.background(_discard_output(process))
            else:
                process.kill()
                await _discard_output(process)
            raise
        finally:
            feeding.cancel()

    def control(self, message: ControlMessage) -> None:
        match message.do:
            case "signal":  # the client's system may number them otherwise
                self._process.signal(signal.Signals.__members__.get(message.name, message.number))
            case "resize":
                self._process.resize(*message.size)
            case "mark":
                if self._on_terminal:
                    self._drop_unread_input()
                self._process.mark()
            case "kill_unmarked":
                self._process.kill_unmarked()
            case "kill":
                self._process.kill()
            case "deadline":
                if enforcer := optional(self._process, EnforcesDeadlines):
                    enforcer.set_deadline(message.deadline(), self._send_report)
            case do:
                raise framing.unknown("notification", do)

    def _send_report(self, report: DeadlineReport) -> None:
        self._exchange.send_now(framing.ENTRY, framing.encode(serialization.write_report(report)))

    def _drop_unread_input(self) -> None:
        """Input queued here counts as unread, like input queued in the terminal."""
        self._stale = self._exchange.backlog
        if self._stdin_write and not self._stdin_write.expired():
            self._stdin_write.reschedule(0)

    async def _feed(self) -> None:
        while frame := await self._exchange.receive(untimed=True):
            kind, data = frame
            is_stale, self._stale = self._stale > 0, max(self._stale - 1, 0)
            if kind == framing.END:
                self._process.close_stdin()
            elif kind == framing.SIDE:
                await self._process.write(data, "side")
            elif not is_stale:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None) as self._stdin_write:
                        await self._process.write(data)
                self._stdin_write = None


async def _discard_output(process: Process) -> None:
    with suppress(HutchError):
        while isinstance(await process.read(), Output):
            pass
