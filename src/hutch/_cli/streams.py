"""This process's standard streams, used without Python's buffers and their locks."""

import contextlib
import errno
import os
import select
import sys
from typing import TYPE_CHECKING

from hutch._model.error_text import printable

if TYPE_CHECKING:
    from hutch._cli.escapes import EscapeFilter

_WRITABLE_TIMEOUT = 1


def fill_closed_descriptors() -> None:
    """Otherwise a socket could become descriptor 1, and receive the code's output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # whoever shares the stream has made it non-blocking
            select.select([], [fd], [])
        except OSError as error:
            raise OSError(error.errno, f"cannot write the output: {error.strerror}") from None


def is_writable(fd: int) -> bool:
    """Whether a short write would go through soon. A final message must not delay the exit."""
    return os.name != "posix" or bool(select.select([], [fd], [], _WRITABLE_TIMEOUT)[1])


def say(message: str) -> None:
    """Put one line on stderr, escaped so that nothing quoted in it can drive a terminal."""
    line = " ".join(part.strip() for part in message.splitlines())
    if sys.stderr:
        with contextlib.suppress(OSError):
            print(f"hutch: {printable(line)}", file=sys.stderr, flush=True)


class Output:
    """A stream for what the code wrote. A terminal gets only what is safe there; others get all."""

    def __init__(self, fd: int, *, interactive: bool = False) -> None:
        self._fd = fd
        self.filter: EscapeFilter | None = None
        if os.isatty(fd):
            from hutch._cli import escapes

            # That is the locale's encoding, and so the terminal's.
            self.filter = escapes.EscapeFilter(sys.getfilesystemencoding(), interactive=interactive)

    def write(self, data: bytes) -> None:
        write(self._fd, self.filter.feed(data) if self.filter else data)

    def close(self) -> None:
        """Leave a terminal as it was found. The descriptor stays open."""
        if self.filter and (rest := self.filter.feed(b"", final=True)) and is_writable(self._fd):
            with contextlib.suppress(OSError):  # the terminal has closed
                write(self._fd, rest)


class Input:
    """Unbuffered standard input. If it cannot be read at all, it counts as empty."""

    def __init__(self) -> None:
        self._terminal = os.isatty(0)

    def read(self, size: int) -> bytes:
        if self._terminal and os.name == "posix":
            import signal

            # A job in the background then gets EIO, rather than being stopped.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while True:
            try:
                return os.read(0, size)
            except BlockingIOError:
                select.select([0], [], [])
            except OSError as error:
                # nohup leaves a standard input that is open only for writing.
                if self._terminal or error.errno == errno.EBADF:
                    return b""
                raise OSError(error.errno, f"cannot read the input: {error.strerror}") from None
