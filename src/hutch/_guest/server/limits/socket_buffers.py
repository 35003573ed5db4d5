"""The kernel memory that sockets hold, from the netlink interface that `ss` uses."""

from __future__ import annotations

import os
from struct import Struct, pack

from hutch._c_modules import _socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_EVERY_STATE, _LISTENING = 0xFFFFFFFF, 10
_UNIX_SHOWS = 0x04 | 0x08 | 0x10 | 0x20  # the peer, waiting clients, the queues and the memory
_UNIX_PEER, _UNIX_CLIENTS, _UNIX_QUEUES, _UNIX_MEMORY, _INET_MEMORY = 2, 3, 4, 5, 7
_HEADER, _ATTRIBUTE, _COUNT = Struct("IHHII"), Struct("HH"), Struct("I")
_MEMORY = Struct("I4xI8xI")  # received, being sent, and queued to be sent
_UNIX_SOCKET, _INET_SOCKET = Struct("2xBxI8x"), Struct("xB2xH62xI")
DEFAULT_SIZE = 212_992
_PER_MESSAGE = 1024  # what the kernel spends on a message of one byte, at the most

_diag: _socket.socket | None = None


def open_interface() -> None:
    """Call it in the sandbox's network namespace, before the filter that forbids this socket."""
    global _diag
    try:
        _diag = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    except (OSError, AttributeError):
        _diag = None


def sizes(inodes: set[int]) -> dict[int, int]:
    """The bytes that each holds, but for those that the kernel does not describe."""
    found: dict[int, int] = {}
    for query in (_unix_sockets, _internet_sockets):
        if _diag and len(found) < len(inodes):
            found |= {inode: size for inode, size in query(_diag) if inode in inodes}
    return found


def guess(path: str, inode: int) -> int:
    """For the socket at a path in /proc that `sizes` left out, which counts as full."""
    try:
        protocol = os.getxattr(path, "system.sockprotoname")
        if os.stat(path).st_ino != inode:
            return 0  # it has been closed, and another has its number
    except OSError:
        return 0  # it has been closed
    return 0 if protocol.startswith((b"TCP", b"UDP")) else DEFAULT_SIZE  # those are unconnected


def _unix_sockets(diag: _socket.socket) -> Iterator[tuple[int, int]]:
    """Their data is charged to the sender, and so is not reported once that has closed."""
    request = pack("BxxxIII8x", _socket.AF_UNIX, _EVERY_STATE, 0, _UNIX_SHOWS)
    for (state, inode), details in _dump(diag, request, _UNIX_SOCKET):
        size, (queued,) = _charged(details, _UNIX_MEMORY), _COUNT.unpack_from(details[_UNIX_QUEUES])
        if state == _LISTENING:
            clients = _COUNT.iter_unpack(details.get(_UNIX_CLIENTS, b""))
            size += sum(DEFAULT_SIZE for (client,) in clients if not client)
        elif not any(details.get(_UNIX_PEER, b"")):
            size += queued + min(queued * _PER_MESSAGE, DEFAULT_SIZE)
        yield inode, size


def _internet_sockets(diag: _socket.socket) -> Iterator[tuple[int, int]]:
    """A connection that is closed or not yet accepted has no inode, and counts for its listener."""
    listeners: dict[int, int] = {}
    by_port: dict[int, int] = {}
    for family in (_socket.AF_INET, _socket.AF_INET6):
        for protocol in (_socket.IPPROTO_TCP, _socket.IPPROTO_UDP):
            request = pack("BBBxI48x", family, protocol, 1 << _INET_MEMORY - 1, _EVERY_STATE)
            for (state, port, inode), details in _dump(diag, request, _INET_SOCKET):
                if state == _LISTENING:
                    listeners[inode] = port
                elif inode:
                    yield inode, _charged(details, _INET_MEMORY)
                else:
                    by_port[port] = by_port.get(port, 0) + _charged(details, _INET_MEMORY)
    yield from ((inode, by_port.pop(port, 0)) for inode, port in listeners.items())


def _charged(details: dict[int, bytes], kind: int) -> int:
    return sum(_MEMORY.unpack_from(details[kind])) if kind in details else 0


def _dump(
    diag: _socket.socket, request: bytes, form: Struct
) -> Iterator[tuple[tuple[int, ...], dict[int, bytes]]]:
    """Each socket's fixed fields and attributes. An error, such as a missing module, ends it."""
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    diag.send(header + request)
    while True:
        batch, start = diag.recv(65536), 0
        while start < len(batch):
            length, kind, *_ = _HEADER.unpack_from(batch, start)
            if kind != _SOCK_DIAG_BY_FAMILY:
                return
            body = batch[start + _HEADER.size : start + length]
            yield form.unpack_from(body), dict(_attributes(body, form.size))
            start += _aligned(length)


def _attributes(body: bytes, start: int) -> Iterator[tuple[int, bytes]]:
    while start < len(body):
        length, kind = _ATTRIBUTE.unpack_from(body, start)
        yield kind, body[start + _ATTRIBUTE.size : start + length]
        start += _aligned(length)


def _aligned(length: int) -> int:
    return (length + 3) & ~3
