"""Sparse files. Their content is pieces of data, and for each hole its length."""

from __future__ import annotations

import errno
import os

from hutch._wire.sandbox_layout import BLOCK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_MIN_HOLE_BYTES, _LONGEST_SCAN = 2**20, 2**30


def is_sparse(fd: int, status: os.stat_result) -> bool:
    if getattr(status, "st_blocks", status.st_size) * 512 >= status.st_size:  # Windows has none
        return False
    # A compressed file has few blocks too, and so have the kernel's, some of which cannot seek.
    try:
        first_hole = os.lseek(fd, 0, os.SEEK_HOLE)
    except OSError:
        return False
    os.lseek(fd, 0, os.SEEK_SET)
    # Where the file system reports no holes, as with FUSE, the data must be scanned for zeros.
    lacks_much = status.st_size - status.st_blocks * 512 >= _MIN_HOLE_BYTES
    return first_hole < status.st_size or (lacks_much and status.st_size <= _LONGEST_SCAN)


def data_ranges(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The offset and length of each part of the first `size` bytes that is not a hole."""
    end = 0
    while end < size:
        try:
            offset = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if offset >= size:
            return
        end = min(os.lseek(fd, offset, os.SEEK_HOLE), size)
        yield offset, end - offset


def read_sparse(fd: int, size: int, piece_size: int) -> Iterator[bytes | int]:
    """It begins with a hole, if only of 0 bytes, and ends early if the file has shrunk."""
    position, has_begun = 0, False
    for offset, length in data_ranges(fd, size):
        if offset > position or not has_begun:
            yield offset - position
        position, has_begun = offset, True
        while position < offset + length:
            if not (piece := os.pread(fd, min(piece_size, offset + length - position), position)):
                return
            position += len(piece)
            yield from with_holes(piece) if length == size else [piece]
    if (last_hole := min(size, os.fstat(fd).st_size) - position) > 0:
        yield last_hole


def with_holes(data: bytes) -> Iterator[bytes | int]:
    """The same content, with a hole for each run of whole blocks of zeros."""
    zeros = bytes(BLOCK)
    start, in_hole = 0, data.startswith(zeros)
    for offset in range(BLOCK, len(data), BLOCK):
        if data.startswith(zeros, offset) != in_hole:
            yield offset - start if in_hole else data[start:offset]
            start, in_hole = offset, not in_hole
    yield len(data) - start if in_hole else data[start:]


def append_hole(fd: int, length: int) -> None:
    os.ftruncate(fd, os.lseek(fd, length, os.SEEK_CUR))
