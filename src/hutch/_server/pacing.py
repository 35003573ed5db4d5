"""Applying the stall timeouts and memory budgets to each request's body and reply."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from hutch._model.json_size import BYTES_PER_VALUE, count_values
from hutch._model.sizes import format_size
from hutch._server.traffic import STALL, TICK, Transfer
from hutch._wire import framing

_BODY_TIMEOUT = 30.0
_BUDGET_TIMEOUT = STALL + 1  # by then, stalled transfers have been evicted
_CHUNK = framing.CHUNK
_VALUES_IN_ANY_BODY = 2**20
_BODY_PER_VALUE = 32


class TooLarge(HTTPException):
    def __init__(self, limit: str) -> None:
        super().__init__(413, f"the body has more than {limit}")


class NoRoom(HTTPException):
    def __init__(self) -> None:
        super().__init__(429, "the server holds too many large requests; send fewer at once")


def transfer_of(scope: Scope) -> Transfer:
    transfer: Transfer = scope["state"]["transfer"]
    return transfer


def pace_body(transfer: Transfer, receive: Receive) -> Receive:
    complete = False

    async def paced() -> Message:
        nonlocal complete
        if complete:  # only a disconnect can follow, and that has no deadline
            return await receive()
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                with transfer.waiting(lambda: deadline.reschedule(0), _BODY_TIMEOUT):
                    message = await receive()
        if transfer.closed:  # even if a chunk just arrived, since its budget has been released
            advice = "the body stopped coming, or came too slowly; send it again"
            raise HTTPException(408, advice, {"Connection": "close"})
        transfer.advance(len(message.get("body", b"")))
        complete = not message.get("more_body")
        return message

    return paced


def pace_reply(transfer: Transfer, send: Send, disconnect: Callable[[], object]) -> Send:
    replies = transfer.traffic.replies

    async def send_one(message: Message) -> None:
        with transfer.waiting(disconnect):
            await send(message)
        transfer.advance(len(message.get("body") or message.get("bytes") or b""))

    async def paced(message: Message) -> None:
        if message["type"] != "http.response.body":
            await send_one(message)
            return
        body, reserved = message.get("body", b""), replies.share(transfer)
        read_ahead = framing.WINDOW if message.get("more_body") else 0
        replies.hold(transfer, max(reserved, len(body) + read_ahead))
        # In pieces, or the transport would copy it all and hide how much has been read.
        last = max(len(body) - 1, 0) // _CHUNK * _CHUNK
        for start in range(0, last, _CHUNK):
            await send_one({**message, "body": body[start : start + _CHUNK], "more_body": True})
            await asyncio.sleep(0)  # yield to other tasks, and let uvicorn detect a disconnect
        await send_one({**message, "body": body[last:]})
        replies.hold(transfer, reserved)

    return paced


async def hold_body(scope: Scope, receive: Receive, limit: int) -> Receive:
    """Read a whole JSON body, within `limit` and the server's budget. Return what replays it."""
    if int(Headers(scope=scope).get("content-length", 0)) > limit:  # h11 has checked its form
        raise TooLarge(format_size(limit))
    transfer, pieces, size = transfer_of(scope), [], 0
    message: Message = {"more_body": True}
    while message.get("more_body"):
        if (message := await receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        pieces.append(message.get("body", b""))
        if (size := size + len(pieces[-1])) > limit:
            raise TooLarge(format_size(limit))
        await _make_room(transfer, size)
    pieces = [b"".join(pieces)]
    most = max(_VALUES_IN_ANY_BODY, limit // _BODY_PER_VALUE)
    if (values := count_values(pieces[0], most)) > most:
        raise TooLarge(f"{most:,} JSON values")
    await _make_room(transfer, size + BYTES_PER_VALUE * values)

    async def replay() -> Message:
        return {"type": "http.request", "body": pieces.pop()} if pieces else await receive()

    return replay


async def _make_room(transfer: Transfer, size: int) -> None:
    for _ in range(round(_BUDGET_TIMEOUT / TICK)):  # in ticks, as stalls are counted
        if transfer.traffic.bodies.try_hold(transfer, size):
            return
        await asyncio.sleep(TICK)
    raise NoRoom
