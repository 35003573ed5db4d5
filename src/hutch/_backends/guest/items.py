"""What `pack` and `unpack` carry, as frames. A hole travels as an ENTRY with only its length."""

from collections.abc import Callable

from hutch._backends.guest.channel import Message
from hutch._backends.guest.replies import field
from hutch._guest import wire
from hutch._model.operations import Entry, Item


def frame_of(item: Item) -> tuple[int, bytes]:
    if isinstance(item, bytes):
        return wire.DATA, item
    return wire.ENTRY, wire.encode(vars(item) if isinstance(item, Entry) else {"hole": item})


def item_of(
    kind: int, payload: bytes, previous: Item | None, read_entry: Callable[[Message], Entry]
) -> Item:
    if kind == wire.DATA and payload:
        return payload
    message = wire.decode(payload)
    return _read_hole(message, previous) if "hole" in message else read_entry(message)


def _read_hole(message: Message, previous: Item | None) -> int:
    """Only the first hole of a file may be empty, or they could follow one another for ever."""
    length: int = field(message, "hole", int)
    if length < (0 if isinstance(previous, Entry) else 1):
        raise wire.ProtocolError("its guest sent a bad hole")
    return length
