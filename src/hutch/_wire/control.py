"""Messages with descriptors, between the caller and its own helper processes.

None of this is exposed to the code: a sandbox's last such message is sent before it gets any.
"""

from __future__ import annotations

from struct import pack

from hutch._c_modules import _socket
from hutch._wire import framing
from hutch._wire.fd_passing import receive_with_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from hutch._wire.framing import Message

_LENGTH = 4


def rights(descriptors: Sequence[int]) -> list[tuple[int, int, bytes]]:
    """The `SCM_RIGHTS` ancillary data that passes `descriptors`."""
    if not descriptors:
        return []
    return [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pack(f"{len(descriptors)}i", *descriptors))]


def frame(message: Message) -> bytes:
    payload = framing.encode(message)
    return len(payload).to_bytes(_LENGTH) + payload


def send(sock: _socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    data = frame(message)
    sent = sock.sendmsg([data], rights(descriptors), _socket.MSG_NOSIGNAL)
    if sent < len(data):
        sock.sendall(data[sent:], _socket.MSG_NOSIGNAL)


def receive(sock: _socket.socket) -> tuple[Message, list[int]]:
    """Raises `EOFError` if the other side has gone."""
    try:
        header, descriptors = receive_with_descriptors(sock, _LENGTH)
        size = int.from_bytes(header)
        payload = b""
        while len(payload) < size and (more := sock.recv(size - len(payload))):
            payload += more
    except ConnectionResetError:
        raise EOFError from None
    if not header or len(payload) < size:
        raise EOFError
    return framing.decode(payload), descriptors
