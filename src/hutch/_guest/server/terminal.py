"""Resetting a terminal for the next command."""

from __future__ import annotations

import os
import termios

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def reset_modes(slave: int) -> None:
    """Canonical input, no echo, output unchanged, and nothing left unread."""
    try:
        _, _, control, _, *speeds, keys = termios.tcgetattr(slave)
        keys[termios.VINTR], keys[termios.VEOF] = b"\x03", b"\x04"
        modes = [termios.ICRNL, 0, control, termios.ICANON | termios.ISIG, *speeds, keys]
        # Not TCSAFLUSH: that waits for a blocked writer, which waits for the guest to read.
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        _drop_input(slave, modes)
    except (termios.error, OSError):
        pass  # it has been hung up


def ignores_interrupt_key(slave: int) -> bool:
    """Whether Ctrl-C should raise SIGINT here, but might not: gVisor's terminals are partial."""
    try:
        termios.tcflow(slave, termios.TCOON)  # changes nothing, and only gVisor lacks it
    except termios.error:
        try:
            return bool(termios.tcgetattr(slave)[3] & termios.ISIG)
        except termios.error:
            pass  # it has been hung up
    return False


def _drop_input(slave: int, modes: list[Any]) -> None:
    try:
        termios.tcflush(slave, termios.TCIFLUSH)
    except termios.error:  # gVisor has no such call
        termios.tcsetattr(slave, termios.TCSANOW, [*modes[:3], 0, *modes[4:]])  # half a line too
        os.set_blocking(slave, False)
        try:
            while os.read(slave, 65536):
                pass
        except BlockingIOError:
            pass
        finally:
            os.set_blocking(slave, True)
            termios.tcsetattr(slave, termios.TCSANOW, modes)
