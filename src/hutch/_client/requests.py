"""Sending requests to a guest, and turning its replies into values and errors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hutch._client import replies
from hutch._client.channel import Channel, Exchange
from hutch._client.launcher import Meter
from hutch._model.errors import BackendError
from hutch._model.operations import Reading
from hutch._wire.framing import ProtocolError
from hutch._wire.replies import Unchecked

if TYPE_CHECKING:
    from hutch._wire.requests import Request


@contextmanager
def exchanging(
    channel: Channel, request: Request, descriptors: Sequence[int] = ()
) -> Iterator[Exchange]:
    """An exchange that is cancelled if the block exits early. A protocol error ends the sandbox."""
    exchange = channel.open(request, descriptors)
    try:
        yield exchange
    except ProtocolError as error:
        channel.lose(str(error))
        raise channel.fresh_error() from None
    finally:
        exchange.abandon()


async def reply(channel: Channel, exchange: Exchange) -> Unchecked:
    if await exchange.receive():
        raise ProtocolError("its guest sent data that was not asked for")
    outcome = exchange.outcome.result()
    if outcome is None:
        raise channel.fresh_error()
    succeeded, message = outcome
    if not succeeded:
        raise replies.failure(message)
    return message


async def ask(channel: Channel, request: Request) -> None:
    with exchanging(channel, request) as exchange:
        await reply(channel, exchange)


async def measure(
    channel: Channel, meter: Meter | None, command: int | None, *, quick: bool
) -> Reading:
    request: Request = {"op": "measure", "command": command, "exact": not quick}
    try:
        with exchanging(channel, request) as exchange:
            reading = replies.reading(await reply(channel, exchange))
    except OSError as error:  # which only a file operation may raise
        raise BackendError(f"the sandbox's use cannot be measured: {error.strerror}") from None
    if meter is None:
        return reading
    try:
        return reading._replace(
            cpu_time=meter.cpu_time(),
            memory=meter.memory(),
            peak_memory=meter.peak_memory(),
            processes=meter.processes_of_commands(),
            oom_kills=meter.oom_kills(),
            refused_forks=meter.refused_forks(),
        )
    except FileNotFoundError:  # it has just ended
        return reading
