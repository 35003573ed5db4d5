"""Keeping a command's orphans below its subreaper, even without `PR_SET_CHILD_SUBREAPER`.

Older versions of gVisor lack it, and reparent every orphan to the guest. There, a subreaper writes
its pid into an rlimit that has no effect, which its descendants inherit. One that changes it
belongs to no command. macOS lacks it too, and there `ProcessTree` tracks them.
"""

from __future__ import annotations

import errno
import os
import resource
from time import sleep

from hutch._os import libc

_TOP = 2**50  # a limit can only be lowered, and a shell's pid is above its subreaper's
_POLL_INTERVAL = 0.2

uses_rlimit_marks = False
"""Whether the guest must read the rlimit marks, which costs a call for each of its children."""


def adopt() -> bool:
    """Become a subreaper. False if the kernel has none, and it is only emulated."""
    if libc.DARWIN:
        return False
    try:
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        return True
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    mark = _TOP - os.getpid()
    if mark < resource.getrlimit(resource.RLIMIT_RSS)[1] % 2**64:  # unless pids have wrapped
        resource.setrlimit(resource.RLIMIT_RSS, (mark, mark))
    return False


def adopter_of(pid: int) -> int | None:
    try:
        return _TOP - resource.prlimit(pid, resource.RLIMIT_RSS)[1]
    except OSError:
        return None


def wait_for_orphans() -> None:
    """For an emulated subreaper: wait until all of its orphans have exited."""
    while libc.DARWIN and os.getppid() != 1:
        sleep(_POLL_INTERVAL)  # only the guest tracks them, and its watchdog kills this subreaper
    own = os.getpid()
    while not libc.DARWIN and any(
        name.isdigit() and int(name) != own and adopter_of(int(name)) == own
        for name in os.listdir("/proc")
    ):
        sleep(_POLL_INTERVAL)
