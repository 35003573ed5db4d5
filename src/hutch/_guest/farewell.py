"""How a warm run ends without making its caller wait while its memory is freed.

The kernel reports an exit only after it has torn the process down, which takes longer than a short
script does. So a process with nothing left to do leaves its exit code on a page that it shares
with the guest, and stops. The code could do so too, but gains nothing over exiting with that code:
the guest then stops every process, for good.
"""

from __future__ import annotations

import mmap
import os

from hutch._guest.c_modules import _signal


class Farewell:
    def __init__(self) -> None:
        self._page = mmap.mmap(-1, 2)
        self._speaker = 0
        # Held here, since the code may replace what `os` has.
        self._getpid, self._kill = os.getpid, os.kill

    def claim(self) -> None:
        """Only this process speaks for the command, and not its forks."""
        self._speaker = self._getpid()

    def say(self, exit_code: int) -> None:
        if self._getpid() == self._speaker:
            self._page[:] = bytes((1, exit_code & 0xFF))
            self._kill(self._speaker, _signal.SIGSTOP)

    def exit_code(self) -> int | None:
        said, exit_code = self._page[:]
        return exit_code if said else None
