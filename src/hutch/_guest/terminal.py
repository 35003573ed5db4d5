"""Putting a terminal in order for the next command."""

import termios


def make_plain(slave: int) -> None:
    """Whole lines in, no echo, output unchanged, and nothing left unread."""
    try:
        _, _, control, _, *speeds, keys = termios.tcgetattr(slave)
        keys[termios.VINTR], keys[termios.VEOF] = b"\x03", b"\x04"
        modes = [termios.ICRNL, 0, control, termios.ICANON | termios.ISIG, *speeds, keys]
        # Not TCSAFLUSH: that waits for a blocked writer, who waits for the guest to read.
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        termios.tcflush(slave, termios.TCIFLUSH)
    except termios.error:
        pass  # it has been hung up
