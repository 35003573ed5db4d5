"""Warnings on the stderr of hutch's own programs, prefixed to tell them from the code's output."""

import logging
import sys
from collections.abc import Callable

from hutch._model.error_text import printable


def _print_prefixed(line: str) -> None:
    print(f"hutch: {printable(line)}", file=sys.stderr, flush=True)


class _LineHandler(logging.Handler):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        try:
            for line in self.format(record).split("\n"):
                self._say(line)
        except Exception:
            self.handleError(record)


def prefix_warnings(say: Callable[[str], None] = _print_prefixed) -> None:
    """`say` marks and escapes a line. A program that has a handler, as a server does, keeps it."""
    logging.lastResort = _LineHandler(say)
