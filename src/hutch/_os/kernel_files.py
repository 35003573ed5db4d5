"""Reading the files that the kernel generates, in /proc and in cgroups."""

from __future__ import annotations

import os

_PIECE = 2**14


def read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)  # a file object would take three more calls
    try:
        pieces = []
        while piece := os.read(fd, _PIECE):
            pieces.append(piece)
        return b"".join(pieces)
    finally:
        os.close(fd)
