"""The server name in a TLS ClientHello (RFC 8446, 4.1.2; RFC 6066, 3)."""

from hutch._egress.streams import Stream

ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
"""A fatal alert, which is all that can be sent to a client in the middle of its handshake."""

_HANDSHAKE = 0x16
_CLIENT_HELLO = 1
_MAX_HELLO_SIZE = 2**16
_MAX_RECORDS = 256


def looks_like_tls(start: bytes) -> bool:
    """Any kind of record counts, so that one put ahead of the hello does not hide it."""
    return bool(start) and 0x14 <= start[0] <= 0x18 and start[1:2] in (b"", b"\x03")


async def peek_server_name(stream: Stream) -> str | None:
    """Raises `ValueError` unless the stream starts with a ClientHello, whole or in fragments."""
    seen, message = b"", b""
    for _ in range(_MAX_RECORDS):
        seen += (first := await stream.read_exactly(1))
        if first[0] != _HANDSHAKE or len(message) > _MAX_HELLO_SIZE:
            break
        header = await stream.read_exactly(4)
        fragment = await stream.read_exactly(int.from_bytes(header[2:]))
        seen += header + fragment
        message += fragment
        if len(message) >= 4 + int.from_bytes(message[1:4]):
            stream.unread(seen)
            return server_name(message)
    raise ValueError("not a ClientHello")


def server_name(message: bytes) -> str | None:
    """Strict, since a server might parse an ambiguous message differently."""
    if message[:1] != bytes([_CLIENT_HELLO]):
        raise ValueError("not a ClientHello")
    rest = _whole(message[1:], 3)[34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers and the compression methods
        _, rest = _split(rest, width)
    extensions = _whole(rest, 2) if rest else b""
    names = []
    while extensions:
        kind = extensions[:2]
        body, extensions = _split(extensions[2:], 2)
        if kind == b"\0\0":
            names.append(_whole(body, 2))
    if not names:
        return None
    if len(names) > 1 or names[0][:1] != b"\0":
        raise ValueError("not one host name")
    return _whole(names[0][1:], 2).decode("ascii")


def _split(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A field whose length comes first, in `width` bytes, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("a field is cut short")
    return data[width:end], data[end:]


def _whole(data: bytes, width: int) -> bytes:
    field, rest = _split(data, width)
    if rest:
        raise ValueError("something follows the last field")
    return field
