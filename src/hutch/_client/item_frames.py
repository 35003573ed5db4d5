"""What `list`, `pack` and `unpack` carry, as frames. A hole is an ENTRY with only its length."""

from collections.abc import Callable
from typing import cast

from hutch._client.channel import Exchange
from hutch._client.replies import checked
from hutch._model.error_text import quote
from hutch._model.errors import FileTooLargeError
from hutch._model.operations import Entry, Item
from hutch._wire import framing
from hutch._wire.replies import FileEntry, Hole, Unchecked

_LARGEST_LISTING = 64 * 2**20  # of JSON: some 300,000 entries


async def receive_listing(
    exchange: Exchange, path: str, read_entry: Callable[[Unchecked], Entry]
) -> list[Entry]:
    entries, size = [], 0
    while frame := await exchange.receive():
        if (size := size + len(frame[1])) > _LARGEST_LISTING:
            raise FileTooLargeError(f"{quote(path)} holds too much to list; list a part")
        entries.append(read_entry(framing.decode(frame[1])))
    return entries


def frame_of(item: Item) -> tuple[int, bytes]:
    if isinstance(item, bytes):
        return framing.DATA, item
    return framing.ENTRY, framing.encode(
        fields_of(item) if isinstance(item, Entry) else Hole(hole=item)
    )


def fields_of(entry: Entry) -> FileEntry:
    return cast("FileEntry", vars(entry).copy())


def item_of(
    kind: int, payload: bytes, previous: Item | None, read_entry: Callable[[Unchecked], Entry]
) -> Item:
    if kind == framing.DATA and payload:
        return payload
    message = framing.decode(payload)
    return _read_hole(message, previous) if "hole" in message else read_entry(message)


def _read_hole(message: Unchecked, previous: Item | None) -> int:
    """Only the first hole of a file may be empty, or they could follow one another for ever."""
    length = checked(Hole, message)["hole"]
    if length < (0 if isinstance(previous, Entry) else 1):
        raise framing.ProtocolError("its guest sent a bad hole")
    return length
