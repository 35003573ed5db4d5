"""File and stream behaviour that programs expect and WASI's C library lacks.

It has no /dev, and its `write` stops at 64 KiB. That is legal, but few programs check for it.
"""

import builtins
import io
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_DEVICES = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_open, _write = open, os.write


def _write_whole(write: Callable[[memoryview], int], data: Any) -> int:
    rest = whole = memoryview(data).cast("B")
    while rest:
        rest = rest[write(rest) :]
    return len(whole)


class _Unbuffered(io.FileIO):
    def write(self, data: Any) -> int:
        return _write_whole(super().write, data)


class _Null(io.RawIOBase):
    name = os.devnull

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return 0

    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


class _Open:
    """Like the built-in, and unlike a function, it does not become a method in a class."""

    __name__ = __qualname__ = "open"
    __doc__ = _open.__doc__

    def __call__(
        self, file: Any, mode: str = "r", buffering: int = -1, *args: Any, **options: Any
    ) -> Any:
        try:
            name = os.fspath(file) if isinstance(file, str | os.PathLike) else None
            if name == os.devnull:
                return _Null() if "b" in mode else io.TextIOWrapper(_Null(), "utf-8")
            if name in _DEVICES:
                file, options["closefd"] = _DEVICES[name], False
            if (
                buffering == 0
                and "b" in mode
                and not args
                and options.keys() <= {"closefd", "opener"}
            ):
                return _Unbuffered(file, mode, **options)
            return _open(file, mode, buffering, *args, **options)
        except BaseException as error:  # so that this frame is in no traceback
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise


def write(fd: int, data: Any, /) -> int:
    return _write_whole(partial(_write, fd), data)


def reopen_output(*, buffered: bool) -> None:
    """The build's own streams are unbuffered, and would lose the end of a long text."""
    for fd, name, errors in ((1, "stdout", "surrogateescape"), (2, "stderr", "backslashreplace")):
        raw = (io.FileIO if buffered else _Unbuffered)(fd, "w", closefd=False)
        raw.name = f"<{name}>"
        binary: Any = io.BufferedWriter(raw) if buffered else raw
        stream = io.TextIOWrapper(binary, "utf-8", errors, "\n", fd == 2, not buffered)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def install() -> None:
    builtins.open = io.open = _Open()
    os.write = write
    reopen_output(buffered=True)
