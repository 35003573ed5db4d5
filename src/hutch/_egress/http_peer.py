"""One end of an HTTP/1.1 connection: h11 over a stream."""

import asyncio
from collections.abc import Iterable

import h11

from hutch._egress.streams import Stream

Headers = list[tuple[bytes, bytes]]

_MAX_HEAD_SIZE = 64 * 2**10


class Peer:
    def __init__(self, stream: Stream, our_role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(our_role, _MAX_HEAD_SIZE)
        self.events = 0

    async def receive(self) -> h11.Event:
        if (event := self.http.next_event()) is not h11.NEED_DATA:
            await asyncio.sleep(0)  # one read can hold tens of thousands of tiny chunks
        while event is h11.NEED_DATA:
            self.http.receive_data(await self.stream.read())
            event = self.http.next_event()
        self.events += 1
        assert isinstance(event, h11.Event)
        return event

    async def send(self, event: h11.Event) -> None:
        if pieces := self.http.send_with_data_passthrough(event):
            await self.stream.write(pieces[0] if len(pieces) == 1 else b"".join(pieces))

    def next_cycle(self) -> bool:
        """False if the connection cannot carry another request."""
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable

    def detach(self) -> Stream:
        """The stream, for what follows HTTP on it."""
        self.stream.unread(self.http.trailing_data[0])
        return self.stream


def values(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    """The items of a header that is a list, in lower case."""
    lines = (value.lower() for key, value in headers if key.lower() == name)
    return [item.strip() for line in lines for item in line.split(b",") if item.strip()]


def without(headers: Iterable[tuple[bytes, bytes]], *names: bytes) -> Headers:
    unwanted = set(names)
    return [(key, value) for key, value in headers if key.lower() not in unwanted]
