"""Prefaulting a fork's pages while it is idle.

A fork shares its parent's pages until it writes to them, and in Python even reading an object
writes to it. Those faults, a few hundred of them, would otherwise be most of a short run's time.
"""

from __future__ import annotations

from hutch._os import libc

# Prefaulting costs several times what it saves, so a spare that waits only briefly in a
# back-to-back batch must not get that far.
IDLE = 0.04

_POPULATE_READ = 22
_POPULATE_WRITE = 23
_LARGEST = 8 * 2**20

_madvise = libc.function("madvise", 3)
_regions: list[tuple[int, int, int]] = []


def record_regions() -> None:
    """Call this before anything large is preloaded: the guest never touches that."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            addresses, permissions, *_ = line.split()
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if permissions.startswith(b"r") and end - start <= _LARGEST and b"[v" not in line:
                advice = _POPULATE_WRITE if permissions.startswith(b"rw") else _POPULATE_READ
                _regions.append((start, end - start, advice))


def touch_pages() -> None:
    for region in _regions:
        try:
            _madvise(*region)
        except OSError:
            pass  # unmapped since
