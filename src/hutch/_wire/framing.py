"""The frames that host and guest exchange. No I/O happens here, and both sides use it.

A frame is a kind, the number of the exchange that it belongs to, and a payload. The host opens an
exchange with REQUEST and the guest ends it with REPLY or FAILURE. Every frame costs its sender
some of the exchange's window, the receiver gives that back with CREDIT once it has used the frame,
and a sender of bulk frames waits while its window is spent. So a slow reader holds up one
exchange and no other. `requests.py` and `replies.py` have the types of the JSON payloads.
"""

from __future__ import annotations

from struct import Struct

from hutch._c_modules import deque, parse_json, render_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any, Never

    Frame = tuple[int, int, bytes]

REQUEST = 0  # JSON, with "op"
REPLY = 1  # JSON
FAILURE = 2  # JSON; on exchange 0, the guest's fatal error
NOTIFY = 3  # JSON, with "do": a notification that controls an open exchange
CREDIT = 4  # a 32-bit count
ENTRY = 5  # JSON: a file, folder or link; a file's DATA follows
DATA = 6  # standard input or output, or a file's content
STDERR = 7
SIDE = 8  # a command's side channel
END = 9  # no more DATA from this side

CHUNK = 256 * 1024
FD_PASSING_THRESHOLD = 2 * 1024 * 1024  # where it can, a file this large goes as a descriptor
MAX_REQUEST = 16 * 1024 * 1024  # room for the kernel's largest argument list, escaped
MAX_REPLY = 1024 * 1024  # a chunk, or the deepest path that a walk reports, escaped
WINDOW = 1024 * 1024
WINDOW_OVERRUN = 4 * 1024 * 1024  # what a command left in its pipes is sent without credit

HEADER = Struct("!BII")
_COUNT = Struct("!I")
_SMALL_READ = 16 * 1024
_FRAME_COST = 128  # so that a window bounds the number of frames, not only their bytes

NO_LOOPBACK = -1  # in place of an errno
HOST_IS_FULL = "No space left on the host's disk"  # as opposed to the sandbox's share of it


class ProtocolError(Exception):
    """The other side sent something that this format does not allow."""


def unknown(what: str, tag: Never) -> ProtocolError:
    """For the last case of a dispatch. mypy rejects the call while any known tag can reach it."""
    return ProtocolError(f"an unknown {what}: {tag!r:.100}")


def frame(kind: int, number: int, payload: bytes) -> bytes:
    """For a pipe or a socket that needs no `Outbox`."""
    return HEADER.pack(kind, number, len(payload)) + payload


def cost(payload: bytes | memoryview) -> int:
    return len(payload) + _FRAME_COST


def encode(message: Mapping[str, object]) -> bytes:
    return render_json(message).encode("ascii")


def decode(payload: bytes) -> dict[str, object]:
    try:
        message, end = parse_json(payload.decode("ascii"))
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message is not JSON") from error
    if end != len(payload) or not isinstance(message, dict):
        raise ProtocolError("a message is not one JSON object")
    return message


def decode_trusted(payload: bytes) -> Any:
    """A message from a process that the code cannot control. Annotate it with its type."""
    return decode(payload)


def encode_credit(amount: int) -> bytes:
    return _COUNT.pack(amount)


def decode_credit(payload: bytes) -> int:
    if len(payload) != _COUNT.size:
        raise ProtocolError("a credit is not four bytes long")
    return int(_COUNT.unpack(payload)[0])


class Decoder:
    """Turns bytes, cut anywhere, into frames."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._pieces: list[bytes] = []
        self.missing = HEADER.size
        """How many more bytes it takes before there can be another frame."""
        self._read_ahead = _SMALL_READ

    @property
    def has_begun(self) -> bool:
        """Whether it holds a part of a frame."""
        return bool(self._pieces)

    def next_read_size(self) -> int:
        """Little until bulk data has come, as a large buffer costs a short run page faults."""
        return self.missing + self._read_ahead

    def feed(self, data: bytes) -> list[Frame]:
        if len(data) >= _SMALL_READ == self._read_ahead:
            self._read_ahead = CHUNK
            # glibc keeps free memory up to twice the largest block yet freed. Without this one,
            # each read's buffers would be given back and faulted in again.
            bytes(WINDOW)
        self._pieces.append(data)
        self.missing -= len(data)
        if self.missing > 0:
            return []
        buffer = b"".join(self._pieces)
        frames = []
        start = 0
        while (end := start + HEADER.size) <= len(buffer):
            kind, number, size = HEADER.unpack_from(buffer, start)
            if kind > END or size > self._max_payload:
                raise ProtocolError(f"a frame of kind {kind} and {size} bytes is not allowed")
            end += size
            if end > len(buffer):
                break
            frames.append((kind, number, buffer[end - size : end]))
            start = end
        self._pieces = [buffer[start:]] if start < len(buffer) else []
        self.missing = end - len(buffer)
        return frames


class Outbox:
    """Frames that wait for the socket. Urgent ones overtake the rest."""

    _BATCH = 256  # buffers in one write; the kernel takes 1,024

    def __init__(self) -> None:
        self._urgent: deque[tuple[bytes, bytes | memoryview]] = deque()
        self._ordered: deque[tuple[bytes, bytes | memoryview]] = deque()
        self._begun: list[bytes | memoryview] = []
        self.taken = 0
        """The cost of all the frames that have left the queues."""

    @property
    def urgent(self) -> int:
        return len(self._urgent)

    def __bool__(self) -> bool:
        return bool(self._begun or self._urgent or self._ordered)

    def put(self, kind: int, number: int, payload: bytes | memoryview, urgent: bool) -> None:
        queue = self._urgent if urgent else self._ordered
        queue.append((HEADER.pack(kind, number, len(payload)), payload))

    def peek(self) -> list[bytes | memoryview]:
        """The buffers to write next. Say how much was written with `advance`."""
        if not self._begun:
            size = 0
            for queue in (self._urgent, self._ordered):
                while queue and size < CHUNK and len(self._begun) < self._BATCH:
                    header, payload = queue.popleft()
                    self._begun += (header, payload)
                    size += len(payload)
                    self.taken += cost(payload)
        return self._begun

    def advance(self, written: int) -> None:
        for index, buffer in enumerate(self._begun):
            if written < len(buffer):
                self._begun[: index + 1] = [memoryview(buffer)[written:]]
                return
            written -= len(buffer)
        self._begun = []
