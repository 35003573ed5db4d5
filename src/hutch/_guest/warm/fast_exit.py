"""Fast exit: a warm run ends without making its caller wait while its memory is freed.

The kernel reports an exit only after it has torn the process down, which takes longer than a short
script does. So a process with nothing left to do leaves its exit code on a page that it shares
with the guest, and stops. The code could do so too, but gains nothing over exiting with that code:
the guest then stops every process, for good.
"""

from __future__ import annotations

import mmap
import os

from hutch._c_modules import _signal


class FastExit:
    def __init__(self) -> None:
        self._page = mmap.mmap(-1, 2)
        self._owner_pid = 0
        # Held here, since the code may replace what `os` has.
        self._getpid, self._kill = os.getpid, os.kill

    def set_owner(self) -> None:
        """Only this process may report the command's exit code, and not its forks."""
        self._owner_pid = self._getpid()

    def report_and_stop(self, exit_code: int) -> None:
        if self._getpid() == self._owner_pid:
            self._page[:] = bytes((1, exit_code & 0xFF))
            self._kill(self._owner_pid, _signal.SIGSTOP)

    def exit_code(self) -> int | None:
        is_set, exit_code = self._page[:]
        return exit_code if is_set else None
