"""Sending and receiving control messages, over a pipe or, with descriptors, over a socket."""

from __future__ import annotations

import os
from struct import pack

from hutch._c_modules import _socket
from hutch._wire import framing
from hutch._wire.control_frames import HELLO, frame, parse, unexpected as unexpected
from hutch._wire.fd_passing import receive_with_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hutch._wire.control_messages import ControlMessage, Failure, PreloadFailure

    Link = _socket.socket | int

NO_SIGPIPE: int = getattr(_socket, "MSG_NOSIGNAL", 0)  # macOS may lack it
_MAX_READ = 8192  # after a large read, a decoder grows the heap for bulk data


def rights(descriptors: Sequence[int]) -> list[tuple[int, int, bytes]]:
    """The `SCM_RIGHTS` ancillary data that passes `descriptors`."""
    if not descriptors:
        return []
    return [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pack(f"{len(descriptors)}i", *descriptors))]


def send(link: Link, message: ControlMessage, descriptors: Sequence[int] = ()) -> None:
    rest, ancillary = frame(message), rights(descriptors)
    while rest:
        if isinstance(link, int):
            rest = rest[os.write(link, rest) :]
        else:
            rest, ancillary = rest[link.sendmsg([rest], ancillary, NO_SIGPIPE) :], []


def receive(link: Link) -> tuple[ControlMessage, list[int]]:
    """Raises `EOFError` if the other side has gone."""
    return Receiver(link).receive()


class Receiver:
    """Reads one message and nothing past it. It can go on after a `BlockingIOError`."""

    def __init__(self, link: Link, max_size: int = framing.MAX_REQUEST) -> None:
        self._link = link
        self._decoder = framing.Decoder(max_size)
        self._descriptors: list[int] = []

    def receive(self) -> tuple[ControlMessage, list[int]]:
        while data := self._read(min(self._decoder.missing, _MAX_READ)):
            if frames := self._decoder.feed(data):
                return parse(*frames[0]), self._descriptors
        raise EOFError

    def _read(self, size: int) -> bytes:
        try:
            if isinstance(self._link, int):
                return os.read(self._link, size)
            data, descriptors = receive_with_descriptors(self._link, size)
        except ConnectionResetError:
            return b""
        self._descriptors += descriptors
        return data


def handshake(incoming: Link, outgoing: Link) -> tuple[ControlMessage, list[int]]:
    """A new process's first act. Returns the message that starts it.

    Another version's messages could mean anything, so none is read: this waits for the caller,
    which reports the mismatch, to hang up. It then raises `EOFError`.
    """
    send(outgoing, HELLO)
    if receive(incoming)[0] != HELLO:
        await_hangup(incoming)
        raise EOFError
    return receive(incoming)


def handshake_or_exit(incoming: Link, outgoing: Link) -> ControlMessage:
    try:
        return handshake(incoming, outgoing)[0]
    except (EOFError, ConnectionError):
        os._exit(1)


def await_hangup(link: Link) -> None:
    """A VM or a container that ends first can take its last message with it."""
    try:
        while os.read(link, _MAX_READ) if isinstance(link, int) else link.recv(_MAX_READ):
            pass
    except ConnectionResetError:
        pass


def failure(error: OSError) -> Failure:
    return {
        "type": "failure",
        "error": error.strerror if error.strerror and not error.errno else str(error),
        "errno": error.errno,
        "strerror": error.strerror,
        "path": error.filename,
    }


def preload_failure(error: BaseException) -> PreloadFailure:
    return {"type": "preload_failure", "error": f"{type(error).__name__}: {error}"[:1000]}
