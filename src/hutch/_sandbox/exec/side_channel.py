"""Messages to and from the programs in `_guest/kernels`. Whatever arrives is hostile."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from hutch._sandbox.exec.line_splitter import LineSplitter

Message = dict[str, Any]

_MAX_STRINGS = 32
_MAX_OUTSIDE_STRINGS = 1024


def encode(message: Message) -> bytes:
    """Raises `TypeError`, `ValueError` or `RecursionError` for what is not JSON."""
    return f"\n{json.dumps(message, allow_nan=False, separators=(',', ':'))}\n".encode()


class MessageReader:
    """Splits a stream into messages, and skips whatever is not one or is too long.

    Parsed, JSON can take thirty times its size. So past `limit` a message must be a few long
    strings and little else, and then it may reach `text_limit`.
    """

    def __init__(self, limit: int, text_limit: int = 0) -> None:
        self._limit = limit
        self._lines = LineSplitter(max(limit, text_limit))

    async def feed(self, data: bytes, take: Callable[[Message, int], object]) -> None:
        """Call `take` with each message that `data` completes, and its size."""
        await self._lines.feed(data, partial(self._parse, take))

    def _parse(self, take: Callable[[Message, int], object], line: bytearray) -> None:
        if len(line) > self._limit and not _is_mostly_text(line):
            return
        try:
            message = json.loads(line.decode())
        except (ValueError, RecursionError):
            return
        if isinstance(message, dict):
            take(message, len(line))


def _is_mostly_text(line: bytearray) -> bool:
    pieces = line.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * _MAX_STRINGS)
    return sum(map(len, pieces[::2])) < _MAX_OUTSIDE_STRINGS
