"""The allow-list: which hosts and addresses the code may connect to. No I/O happens here."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from hutch._egress.refusals import Denied
from hutch._model.hosts import Address, Target, as_address, is_public, parse_pattern


class Rules:
    """What `network=True`, or a list of hosts, allows."""

    def __init__(
        self, network: Literal[True] | Iterable[str], *, private_names: bool = False
    ) -> None:
        """With `private_names`, the listed names may resolve to private addresses."""
        self._private_names = private_names
        self.allows_any_public = network is True
        patterns = [] if network is True else list(map(parse_pattern, network))
        self.names_loopback = any(is_loopback(pattern.host) for pattern in patterns)
        self._entries = {(each.host, port) for each in patterns for port in each.ports}

    def allows(self, target: Target) -> bool:
        """Asked before a name is resolved, since a query is itself a message to the outside."""
        host, port = target
        if self.allows_any_public:
            address = as_address(host)
            return is_public(address) if address else host != "localhost"
        labels = host.split(".")
        wildcards = (".".join(["*", *labels[start:]]) for start in range(1, len(labels)))
        return any((name, port) in self._entries for name in (host, *wildcards))

    def check(self, target: Target) -> None:
        if not self.allows(target):
            listed = not self.allows_any_public
            raise Denied(target, "it is not on the allow-list" if listed else "it is not public")

    def usable(
        self, target: Target, addresses: Sequence[Address], own: Collection[Address] = ()
    ) -> list[Address]:
        """Those of an allowed target's `addresses` that may be connected to.

        `own` are this machine's. Connecting to them from here would bypass its firewall.
        """
        usable = [address for address in addresses if self._may_use(target, address, own)]
        if addresses and not usable:
            raise Denied(target, "it leads to a private address, which network= does not list")
        return usable

    def _may_use(self, target: Target, address: Address, own: Collection[Address]) -> bool:
        if self.allows_any_public:
            return is_public(address) and address not in own
        if target.host == "localhost":
            return address.is_loopback
        is_listed = (str(address), target.port) in self._entries
        return is_public(address) or is_listed or self._private_names


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host == "localhost"
