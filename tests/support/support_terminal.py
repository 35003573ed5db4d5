"""What a command shows on a terminal."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def terminal():
    """Yields a terminal to write to, and all that it showed, which is complete after the block."""
    screen, device = os.openpty()
    shown = bytearray()

    def watch():
        with contextlib.suppress(OSError):  # how Linux says that the last writer has gone
            while piece := os.read(screen, 2**16):
                shown.extend(piece)

    with open(screen, "rb"), ThreadPoolExecutor(1) as threads, open(device, "wb"):
        threads.submit(watch)
        yield device, shown
