"""Keeping what a command leaves behind below its keeper, even on a kernel without subreapers.

Older versions of gVisor have none, and give every orphan to the guest. There, a keeper writes its
id into a limit that has no effect, which all below it inherit. One that changes it is a stray.
macOS has none either, and there `darwin.Family` traces them.
"""

from __future__ import annotations

import errno
import os
import resource
from time import sleep

from hutch._guest import libc

_TOP = 2**50  # a limit can only be lowered, and a shell's id is above its keeper's
_REST = 0.2

marks_matter = False
"""Whether the guest is to look for marks, which costs a call for each of its children."""


def adopt() -> bool:
    """Become the parent of whatever is orphaned below this process. False if only in name."""
    if libc.DARWIN:
        return False
    try:
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        return True
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    mark = _TOP - os.getpid()
    if mark < resource.getrlimit(resource.RLIMIT_RSS)[1] % 2**64:  # unless ids have started over
        resource.setrlimit(resource.RLIMIT_RSS, (mark, mark))
    return False


def adopter_of(pid: int) -> int | None:
    try:
        return _TOP - resource.prlimit(pid, resource.RLIMIT_RSS)[1]
    except OSError:
        return None


def outlive() -> None:
    """Wait until none that this process adopted in name is left."""
    while libc.DARWIN and os.getppid() != 1:
        sleep(_REST)  # only the guest knows them, and its watchdog ends this keeper
    own = os.getpid()
    while not libc.DARWIN and any(
        name.isdigit() and int(name) != own and adopter_of(int(name)) == own
        for name in os.listdir("/proc")
    ):
        sleep(_REST)
