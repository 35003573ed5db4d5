"""SOCKS5's CONNECT (RFC 1928): a server for the code, and a client for the upstream proxy."""

import ipaddress

from hutch._egress.refusals import Denied, Refusal
from hutch._egress.streams import Stream
from hutch._model.hosts import Target, as_address, normal_host

VERSION = b"\x05"

_NO_LOGIN, _PASSWORD, _NO_METHOD = 0, 2, 0xFF
_CONNECT = 1
_IPV4, _NAME, _IPV6 = 1, 3, 4
_SUCCEEDED, _NOT_ALLOWED, _UNREACHABLE, _NO_SUCH_COMMAND = 0, 2, 4, 7


async def read_request(client: Stream) -> Target | None:
    """None if the request is unsupported, in which case the error reply has been sent."""
    _, count = await client.read_exactly(2)
    method = _NO_LOGIN if _NO_LOGIN in await client.read_exactly(count) else _NO_METHOD
    await client.write(VERSION + bytes([method]))
    if method == _NO_METHOD:
        return None
    _, command, _ = await client.read_exactly(3)
    target = await _read_target(client)
    if command != _CONNECT or not target:
        await client.write(_reply(_NO_SUCH_COMMAND if target else _NOT_ALLOWED))
        return None
    return target


async def send_reply(client: Stream, refusal: Refusal | None) -> None:
    failure = _NOT_ALLOWED if isinstance(refusal, Denied) else _UNREACHABLE
    await client.write(_reply(failure if refusal else _SUCCEEDED))


async def connect(proxy: Stream, target: Target, login: tuple[bytes, bytes] | None) -> bool:
    """Send CONNECT to `proxy`, and return whether it connected to `target`."""
    await proxy.write(
        VERSION + _length_prefixed(bytes([_NO_LOGIN, _PASSWORD] if login else [_NO_LOGIN]))
    )
    _, method = await proxy.read_exactly(2)
    if login and method == _PASSWORD:
        await proxy.write(b"\x01" + b"".join(map(_length_prefixed, login)))
        _, method = await proxy.read_exactly(2)  # zero, if the password was right
    if method != _NO_LOGIN:
        return False
    if address := as_address(target.host):
        host = bytes([_IPV4 if address.version == 4 else _IPV6]) + address.packed
    else:
        host = bytes([_NAME]) + _length_prefixed(target.host.encode())
    await proxy.write(VERSION + bytes([_CONNECT, 0]) + host + target.port.to_bytes(2))
    _, status, _ = await proxy.read_exactly(3)
    await _read_target(proxy)
    return status == _SUCCEEDED


async def _read_target(stream: Stream) -> Target | None:
    (kind,) = await stream.read_exactly(1)
    if kind == _NAME:
        (size,) = await stream.read_exactly(1)
        text = (await stream.read_exactly(size)).decode(errors="replace")
    elif kind in (_IPV4, _IPV6):
        text = str(ipaddress.ip_address(await stream.read_exactly(4 if kind == _IPV4 else 16)))
    else:
        return None
    host, port = normal_host(text), int.from_bytes(await stream.read_exactly(2))
    return Target(host, port) if host and port else None


def _reply(status: int) -> bytes:
    return VERSION + bytes([status, 0, _IPV4]) + bytes(6)  # zeros hide the host's address


def _length_prefixed(data: bytes) -> bytes:
    return bytes([len(data)]) + data
