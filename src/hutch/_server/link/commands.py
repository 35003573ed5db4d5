"""A command that a link has started: its input, its output, and what steers it."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress

from hutch._backends import reactor
from hutch._backends.guest.channel import Exchange
from hutch._backends.interface import Process
from hutch._backends.remote import forms
from hutch._guest import wire
from hutch._model.errors import HutchError, PolicyError
from hutch._model.operations import Exit, Output
from hutch._server.link.requests import Steering


async def receive_script(exchange: Exchange, size: int) -> bytes:
    content = bytearray()
    while len(content) < size and (frame := await exchange.receive()):
        content += frame[1]
    if len(content) != size:
        raise PolicyError("the script is not as long as was said")
    return bytes(content)


async def relay(process: Process, exchange: Exchange, runs_on: Callable[[], bool]) -> Exit:
    """If this is cancelled the command is ended, unless it `runs_on` without its client."""
    feeding = reactor.background(_feed(process, exchange))
    try:
        while isinstance(item := await process.read(), Output):
            await exchange.send(forms.KINDS[item.stream], item.data, patient=True)
        return item
    except asyncio.CancelledError:
        if runs_on():
            reactor.background(_discard_output(process))
        else:
            process.kill()
            await _discard_output(process)
        raise
    finally:
        feeding.cancel()


def steer(process: Process, note: Steering) -> None:
    match note.do:
        case "signal":  # the client's system may number them otherwise
            process.signal(signal.Signals.__members__.get(note.name, note.number))
        case "resize":
            process.resize(*note.size)
        case "mark":
            process.mark()
        case "kill_unmarked":
            process.kill_unmarked()
        case "kill":
            process.kill()


async def _feed(process: Process, exchange: Exchange) -> None:
    while frame := await exchange.receive(patient=True):
        kind, data = frame
        if kind == wire.END:
            process.close_stdin()
        else:
            await process.write(data, "side" if kind == wire.SIDE else "stdin")


async def _discard_output(process: Process) -> None:
    with suppress(HutchError):
        while isinstance(await process.read(), Output):
            pass
