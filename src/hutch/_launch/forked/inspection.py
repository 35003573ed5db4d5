"""The host's own look at a slot that says it is ready for another run."""

import os
from collections.abc import Iterable

from hutch._os.kernel_files import read

# Only counters that never go down, and lists of what can outlive its socket.
_NETWORK_TABLES = ("dev", "snmp", "snmp6", "netstat", "rt6_stats", "ip6_flowlabel")


class Inspection:
    """What the kernel says of a slot before its first run, which it must say again after each."""

    def __init__(self, guest_pidfd: int, *, has_namespaces: bool) -> None:
        """Raises `OSError` where /proc does not tell."""
        self.guest = guest = _number(f"/proc/self/fdinfo/{guest_pidfd}", b"Pid")
        if has_namespaces:
            forker = _number(f"/proc/{guest}/status", b"PPid")
        else:
            forker = int(read(_children(guest)))
        # Any process of the code's descends from one of these two.
        self._tables = [_children(guest), _children(forker)]
        self._sockets = None
        if has_namespaces:
            self._tables += _existing(f"/proc/{guest}/net/{name}" for name in _NETWORK_TABLES)
            self._sockets = f"/proc/{guest}/net/sockstat"
        self._when_new = self._look()

    def finds_no_trace(self) -> bool:
        return self._look() == self._when_new

    def _look(self) -> list[bytes]:
        found = [read(path) for path in self._tables]
        if self._sockets:  # its other lines count the whole machine's
            found.append(read(self._sockets).partition(b"\n")[0])
        return found


def _children(pid: int) -> str:
    return f"/proc/{pid}/task/{pid}/children"


def _number(path: str, label: bytes) -> int:
    return int(read(path).partition(b"\n%s:" % label)[2].split()[0])


def _existing(paths: Iterable[str]) -> list[str]:
    """A kernel may lack IPv6."""
    return [path for path in paths if os.path.exists(path)]
