"""Passing the host a descriptor over `SCM_RIGHTS`, so that large files bypass the channel."""

from __future__ import annotations

from struct import pack

from hutch._guest.c_modules import _socket


def lend(over: int, fd: int) -> None:
    """`over` is the socket that came with the request."""
    sock = _socket.socket(fileno=over)
    try:
        sock.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pack("i", fd))])
    finally:
        sock.detach()
