"""File operations and loopback connections that a link asks of a sandbox."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing, suppress

from hutch._backends.remote import messages
from hutch._client.channel import Exchange
from hutch._client.item_frames import fields_of, frame_of
from hutch._model.backend import Connection
from hutch._model.errors import FileTooLargeError, PolicyError
from hutch._model.operations import Entry, Item
from hutch._server.link.requests import FileRequest, read_entry_or_hole
from hutch._wire import framing
from hutch._wire.replies import FileEntry


async def operate(
    connection: Connection, exchange: Exchange, message: messages.FileRequest
) -> FileEntry | None:
    request = FileRequest.read(message)
    root, path = request.root, request.path
    if not root[0].startswith("/"):
        raise PolicyError("a root must begin with an absolute path")
    match message["op"]:
        case "read":
            async with aclosing(connection.read(root, path, request.limit)) as pieces:
                await _send_all(exchange, pieces)
        case "pack":
            if request.exact and root != (connection.workdir,):  # it reads more than the code can
                raise PolicyError("only the workspace can be copied exactly")
            items = connection.pack(root, path, exact=request.exact, leave_out=request.leave_out)
            async with aclosing(items):
                await _send_all(exchange, items)
        case "unpack":
            await connection.unpack(root, _received(exchange))
        case "stat":
            return fields_of(await connection.stat(root, path, follow=request.follow))
        case "list":
            for entry in await connection.list(root, path, request.depth, settle=request.settle):
                await _send_entry(exchange, entry)
        case "move":
            await connection.move(root, path, request.to)
        case "remove":
            await connection.remove(root, path, recursive=request.recursive)
        case op:
            raise framing.unknown("file operation", op)
    return None


async def _send_all(exchange: Exchange, items: AsyncIterable[Item]) -> None:
    async for item in items:
        if isinstance(item, Entry):
            await _send_entry(exchange, item)
        else:
            await exchange.send(*frame_of(item), untimed=True)


async def _send_entry(exchange: Exchange, entry: Entry) -> None:
    # It would be split in two, so the code could make the client drop the link.
    if len(payload := framing.encode(vars(entry))) > framing.CHUNK:
        raise FileTooLargeError("a path in the sandbox is too long to send; leave its folder out")
    await exchange.send(framing.ENTRY, payload, untimed=True)


async def _received(exchange: Exchange) -> AsyncGenerator[Item]:
    in_file = False
    while (frame := await exchange.receive(untimed=True)) and frame[0] != framing.END:
        item = read_entry_or_hole(frame[1]) if frame[0] == framing.ENTRY else frame[1]
        if isinstance(item, Entry):
            in_file = item.type == "file" and item.twin is None
        elif not in_file:
            raise PolicyError("content came without a file to put it in")
        yield item
    if not frame:  # a partial upload must not be taken as complete
        raise asyncio.CancelledError


async def splice(sock: socket.socket, exchange: Exchange, released: asyncio.Event) -> None:
    """Until both sides have finished, or the client has and will read no more."""
    loop = asyncio.get_running_loop()

    async def outward() -> None:
        with suppress(OSError):
            while data := await loop.sock_recv(sock, framing.CHUNK):
                await exchange.send(framing.DATA, data, untimed=True)
        exchange.end()
        released.set()

    async with asyncio.TaskGroup() as both:
        sending = both.create_task(outward())
        while (frame := await exchange.receive(untimed=True)) and frame[0] != framing.END:
            with suppress(OSError):
                await loop.sock_sendall(sock, frame[1])
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        await released.wait()
        sending.cancel()
