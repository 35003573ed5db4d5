"""GNU's sparse format 1.0 for a tar member, which `tarfile` reads but does not write.

The member's content is a map of the file's data, in lines of decimal numbers, and then that data.
"""

from collections.abc import Callable, Iterator
from tarfile import BLOCKSIZE, TarInfo

from hutch._model.operations import content_length

Range = tuple[int, int]
"""The offset and length of a part of a file that is not a hole."""

PREFIX = "GNU.sparse."
_LONGEST_NUMBER = 19


class DataMap:
    """Where a file's data lies, from its pieces of data and the lengths of its holes."""

    def __init__(self) -> None:
        self.ranges: list[Range] = []
        self._position = 0

    def add(self, piece: bytes | int) -> None:
        start, self._position = self._position, self._position + content_length(piece)
        if isinstance(piece, bytes):
            if self.ranges and sum(self.ranges[-1]) == start:
                start, _ = self.ranges.pop()
            self.ranges.append((start, self._position - start))


def make_sparse(member: TarInfo, ranges: list[Range], serial: int) -> bytes:
    """Turn a file's header into a sparse one's. Returns the map, which the data must follow."""
    ranges = [*ranges, (member.size, 0)]
    numbers = [len(ranges), *(number for each in ranges for number in each)]
    layout = "".join(f"{number}\n" for number in numbers).encode()
    layout += bytes(-len(layout) % BLOCKSIZE)
    fields = {"major": "1", "minor": "0", "name": member.name, "realsize": str(member.size)}
    member.pax_headers = {PREFIX + key: value for key, value in fields.items()}
    member.name = f"GNUSparseFile.0/{serial}"  # for a tar that does not support this format
    member.size = len(layout) + sum(length for _, length in ranges)
    return layout


def name_and_size(fields: dict[str, str]) -> tuple[str, int]:
    """The real ones, from a sparse member's extended header. Raises `ValueError`."""
    major, minor, name, size = (
        fields.get(PREFIX + key, "") for key in ("major", "minor", "name", "realsize")
    )
    if (major, minor) != ("1", "0"):
        raise ValueError("another sparse format")
    return name, int(size)


def read_map(
    read: Callable[[int], bytes], stored: int, size: int, admit: Callable[[int], None]
) -> list[Range]:
    """Read the map of a member of `stored` bytes, whose file has `size`. Raises `ValueError`.

    `admit` is given the number of ranges before they are read, and may raise.
    """

    def read_numbers() -> Iterator[int]:
        nonlocal stored
        rest = b""
        while (stored := stored - BLOCKSIZE) >= 0 and len(rest) <= _LONGEST_NUMBER:
            *lines, rest = (rest + read(BLOCKSIZE)).split(b"\n")
            yield from map(int, lines)
        raise ValueError("a map without an end")

    numbers = read_numbers()
    if (count := next(numbers)) < 0:
        raise ValueError("a map of negative length")
    admit(count)
    ranges, end = [], 0
    for _ in range(count):
        offset, length = next(numbers), next(numbers)
        if not end <= offset <= (end := offset + length) <= size:
            raise ValueError("a map that is out of order")
        ranges.append((offset, length))
    if sum(length for _, length in ranges) != stored:
        raise ValueError("a map of other data")
    return ranges
