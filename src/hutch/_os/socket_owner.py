"""The uid at the other end of a loopback TCP connection. Linux only; see sock_diag(7)."""

import os
import socket
import struct
from contextlib import suppress

Address = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY_STATE = 0xFFFFFFFF
_ANY_INTERFACE_AND_COOKIE = bytes(4) + b"\xff" * 8

_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI")
_ENDPOINTS = struct.Struct("!HH16s16s")
_RESPONSE = struct.Struct("=4x4s44x12xII")  # the two ports, the owner, the inode


def is_own_user(peer: Address, own: Address) -> bool:
    """Also False if the owner cannot be determined."""
    with suppress(OSError):
        return owner_of(peer, own) == os.geteuid()
    return False


def can_tell_users_apart(loopback: str) -> bool:
    with (
        socket.create_server((loopback, 0), family=_family_of(loopback)) as server,
        socket.create_connection(server.getsockname()[:2]) as client,
    ):
        return is_own_user(client.getsockname(), server.getsockname())


def owner_of(peer: Address, own: Address) -> int | None:
    """The user who holds the socket at `peer` that is connected to `own`, if anyone still does.

    Raises `OSError` where sock_diag is unavailable.
    """
    if not hasattr(socket, "AF_NETLINK"):
        raise OSError("only Linux says which user a connection comes from")
    family = _family_of(own[0])
    ends = _ENDPOINTS.pack(
        peer[1], own[1], *(socket.inet_pton(family, end[0]) for end in (peer, own))
    )
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE)
    request += ends + _ANY_INTERFACE_AND_COOKIE
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        response = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel replies during send()
    if _HEADER.unpack_from(response)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    ports, user, inode = _RESPONSE.unpack_from(response, _HEADER.size)
    # Failing a match, the kernel describes a listener on that port. And a socket that has been
    # closed has no inode, and is reported as root's.
    return int(user) if ports == ends[:4] and inode else None


def _family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
