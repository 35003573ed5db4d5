"""Hosts and the patterns that allow them, each in canonical form."""

import ipaddress
import re
from typing import Literal, NamedTuple

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_Network = bool | Literal["host"] | tuple[str, ...]

WEB_PORTS = (80, 443)

_MAX_NAME_LENGTH = 253
_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")


class Target(NamedTuple):
    """Where a connection is to go. An IPv6 address has no brackets here."""

    host: str
    port: int

    def __str__(self) -> str:
        return _format_authority(self.host, self.port)


class Pattern(NamedTuple):
    """An entry of a list of hosts. `host` may start with "*."."""

    host: str
    port: int | None

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def has_host(self, host: str) -> bool:
        """A wildcard stands for one or more whole labels. `host` may be a wildcard too."""
        return host.endswith(self.host[1:]) if self.host.startswith("*.") else host == self.host

    def __str__(self) -> str:
        return _format_authority(self.host, self.port)


class IndexAccess(NamedTuple):
    """Marks a sandbox whose allow-list is the caller's own package index.

    The listed names may then lead to private addresses, and a secret goes only into GET and HEAD
    requests, so that an install script cannot publish with it. A secret is a whole login,
    "user:password", whose placeholder the installer gives as the password of a nameless user.
    """

    authorities: bytes = b""
    """More certificates to trust, as PEM."""


def parse_pattern(entry: object, field: str = "network") -> Pattern:
    if isinstance(entry, str):
        text = entry.strip()
        rest = text.removeprefix("*.")
        if found := split_authority(rest):
            host, port = found
            if rest == text:
                return Pattern(host, port)
            if not as_address(host):
                return Pattern(f"*.{host}", port)
    raise PolicyError(
        f"{field} entry {quote(entry)} is not a host; write it without a scheme or path, "
        "as in 'api.example.org', '*.example.com', 'db.test:5432' or '[2001:db8::1]'"
    )


def split_authority(text: str) -> tuple[str, int | None] | None:
    """The normal host and the port of `host[:port]`, or None if that is not what it is."""
    if not (match := _AUTHORITY.fullmatch(text)):
        return None
    raw, port = match[1], int(match[2]) if match[2] else None
    in_brackets = raw.startswith("[") and raw.endswith("]") and ":" in raw
    host = normal_host(raw[1:-1] if in_brackets else raw)
    return (host, port) if host and (port is None or 0 < port < 2**16) else None


def normal_host(text: str) -> str | None:
    """Lower case, IDNA, and no trailing dot. None if it is neither a name nor an address."""
    if len(text) > _MAX_NAME_LENGTH + 1:
        return None
    if not text.isascii():
        import idna  # the standard library's codec is IDNA 2003, which turns faß.de into fass.de

        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError:
            return None
    name = text.lower().removesuffix(".")
    if address := as_address(name):
        return str(address)
    labels = name.split(".")
    # Resolvers read 127.1 and 0x7f000001 as addresses, so those must not pass for names.
    is_name = all(map(_LABEL.fullmatch, labels)) and not _NUMBER.fullmatch(labels[-1])
    return name if is_name and len(name) <= _MAX_NAME_LENGTH else None


def as_address(host: str) -> Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return None if address.scope_id else address.ipv4_mapped or address
    return address


def network_within(asked: _Network, ceiling: _Network) -> bool:
    """Whether `ceiling` allows every connection that `asked` does."""
    if asked is False or ceiling == "host":
        return True
    if not isinstance(asked, tuple):
        return asked == ceiling
    wanted = list(map(parse_pattern, asked))
    if not isinstance(ceiling, tuple):
        return ceiling and not any(_is_private(pattern.host) for pattern in wanted)
    granted = list(map(parse_pattern, ceiling))
    return all(
        any(each.has_host(pattern.host) and port in each.ports for each in granted)
        for pattern in wanted
        for port in pattern.ports
    )


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not special


_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# What `is_global` lets through, in some versions of Python or in all.
_NOT_PUBLIC = [
    ipaddress.ip_network(network)
    for network in (
        "168.63.129.16/32",  # Azure's host agent
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "2001::/23",  # protocol assignments, Teredo among them
        "2002::/16",  # 6to4, which wraps any IPv4 address
        "3fff::/20",  # documentation
    )
]


def _is_private(host: str) -> bool:
    address = as_address(host)
    return not is_public(address) if address else host == "localhost"


def _format_authority(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
