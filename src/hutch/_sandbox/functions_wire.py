"""Messages to and from the programs in `_guest/kernels`. Whatever arrives is hostile."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from functools import cache
from typing import Any

from hutch import _guest

Message = dict[str, Any]

_LINES_BETWEEN_RESTS = 64
_REST = 0.001


@cache
def guest_source(name: str) -> str:
    with open(os.path.join(_guest.__path__[0], "kernels", name), encoding="utf-8") as file:
        return file.read()


def encode(message: Message) -> bytes:
    """Raises `TypeError`, `ValueError` or `RecursionError` for what is not JSON."""
    return f"\n{json.dumps(message, allow_nan=False, separators=(',', ':'))}\n".encode()


class Reader:
    """Splits a stream into messages. What is not one, or is longer than `limit`, is skipped."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial: bytearray | None = bytearray()
        self._lines = 0

    async def feed(self, data: bytes) -> AsyncIterator[tuple[Message, int]]:
        """Yield each message that `data` completes, with its size."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._extend(end)
            line, self._partial = self._partial, bytearray()
            self._lines += 1
            if self._lines % _LINES_BETWEEN_RESTS == 0:  # a flood must not hold up other sandboxes
                await asyncio.sleep(_REST if len(ends) > _LINES_BETWEEN_RESTS else 0)
            if line and (message := _decode(line)):
                yield message, len(line)
        self._extend(rest)

    def _extend(self, data: bytes) -> None:
        if self._partial is not None and len(self._partial) + len(data) <= self._limit:
            self._partial += data
        else:
            self._partial = None


def _decode(line: bytearray) -> Message | None:
    try:
        message = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None
