"""Landlock: rules on paths that a process puts on itself, with no privilege."""

from __future__ import annotations

import os
import stat
from struct import pack

from hutch._os import real_paths
from hutch._os.libc import function

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

SCOPED_ABI = 6  # from it, signals and abstract sockets can be confined

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES = 1 << 6 | 1 << 11
_TRUNCATE, _IOCTL_DEV = 1 << 14, 1 << 15
_EVERYTHING = (1 << 16) - 1
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_BOTH_SCOPES = 0x3
_GET_VERSION = 1
_PATH_BENEATH = 1

READ = _EXECUTE | _READ_FILE | _READ_DIR
WRITE = _EVERYTHING & ~_MAKE_DEVICES & ~_IOCTL_DEV
DEVICE = _READ_FILE | _WRITE_FILE | _IOCTL_DEV

_create_ruleset = function("landlock_create_ruleset", 3, 444, symbol="syscall")
_add_rule = function("landlock_add_rule", 4, 445, symbol="syscall")
_restrict_self = function("landlock_restrict_self", 2, 446, symbol="syscall")


def kernel_abi() -> int:
    """Raises `OSError` where Landlock is missing, switched off or filtered out."""
    return _create_ruleset(0, 0, _GET_VERSION)


def rule(path: str, rights: int, abi: int) -> tuple[int, bytes]:
    """An open descriptor, which the caller closes, and the rule that grants `rights` below it.

    A path to read must be a real one: another sandbox may have put a link in its place.
    """
    fd = real_paths.open_real(path) if rights == READ else os.open(path, os.O_PATH)
    if not stat.S_ISDIR(os.fstat(fd).st_mode):
        rights &= _ON_FILES
    return fd, pack("=Qi", rights & _handled(abi), fd)


def ruleset(abi: int, rules: Iterable[tuple[int, bytes]], *, scoped: bool) -> int:
    """All that no rule grants is denied. `scoped` keeps signals and abstract sockets inside."""
    attributes = pack("Q", _handled(abi))
    if scoped and abi >= SCOPED_ABI:
        attributes += pack("QQ", 0, _BOTH_SCOPES)
    fd = _create_ruleset(attributes, len(attributes), 0)
    for _, packed in rules:
        _add_rule(fd, _PATH_BENEATH, packed, 0)
    return fd


def restrict_self(ruleset: int) -> None:
    """Closes the descriptor."""
    _restrict_self(ruleset, 0)
    os.close(ruleset)


def _handled(abi: int) -> int:
    return _EVERYTHING if abi >= 5 else _EVERYTHING & ~_IOCTL_DEV
