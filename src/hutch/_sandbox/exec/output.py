"""Keeping a bounded part of a command's output."""

import codecs
import re
from collections import deque
from itertools import takewhile

_MARK = b"\n[... %d bytes cut ...]\n"
_ANY_MARK = rb"\n\[\.\.\. (\d+) bytes cut \.\.\.\]\n"
_NEAR_THE_MIDDLE = 32
_MAX_CHARACTER = 4


class HeadAndTail:
    """All of a stream up to `limit` bytes. Past that, its two ends with a mark between them."""

    def __init__(self, limit: int | None) -> None:
        self.size = 0
        self.truncated = False
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self._limit is None or self.size <= self._limit // 2:
            self._head += data
            return
        self.truncated = self.size > self._limit
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail += memoryview(data)[room:]
        del self._tail[: max(0, len(self._head) + len(self._tail) - self._limit)]

    def value(self) -> bytes:
        """Never longer than the limit, the mark included."""
        if self._limit is None or not self.truncated:
            return bytes(self._head + self._tail)
        keep = (self._limit - len(_MARK % self.size)) // 2
        if keep < 0:
            return bytes(self._head + self._tail)
        head = self._head[: keep - _unfinished(self._head[:keep])]
        tail = self._tail[len(self._tail) - keep :]
        del tail[: _continuations(tail)]
        return bytes(head + _MARK % (self.size - len(head) - len(tail)) + tail)


def shorten(output: bytes, limit: int) -> bytes:
    """Cut what `HeadAndTail` kept to a lower limit. The new mark counts both cuts."""
    if len(output) <= limit:
        return output
    kept = HeadAndTail(limit)
    kept.add(output)
    middle = output[len(output) // 2 - _NEAR_THE_MIDDLE : len(output) // 2 + _NEAR_THE_MIDDLE]
    if earlier := re.search(_ANY_MARK, middle):
        kept.size += max(0, int(earlier[1]) - len(earlier[0]))
    return kept.value()


def _continuations(data: bytearray) -> int:
    """How many bytes at the start belong to a character that began before it."""
    return len(list(takewhile(lambda byte: byte & 0xC0 == 0x80, data[: _MAX_CHARACTER - 1])))


def _unfinished(data: bytearray) -> int:
    """How many bytes at the end begin a character that they do not finish."""
    decoder = new_decoder()
    decoder.decode(data[-_MAX_CHARACTER:])
    return len(decoder.getstate()[0])


def new_decoder() -> codecs.IncrementalDecoder:
    """Holds back the first part of a character that is split across two writes."""
    return codecs.getincrementaldecoder("utf-8")("replace")


class Unread:
    """The latest text that nobody has taken yet, up to `limit` characters."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._pieces: deque[str] = deque()
        self._size = 0

    def __bool__(self) -> bool:
        return self._size > 0

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._size += len(text)
        while self._limit is not None and self._size > self._limit:
            oldest = self._pieces.popleft()
            self._size -= len(oldest)
            if self._size < self._limit:
                self._pieces.appendleft(oldest[self._size - self._limit :])
                self._size = self._limit

    def take(self) -> str:
        text = "".join(self._pieces)
        self._pieces.clear()
        self._size = 0
        return text
