"""A rate-limited log handler, so that no client can flood the log through any library."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from hutch._model.error_text import printable

_PERIOD = 60
_REPEATS = 5


class _BoundedHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self) -> None:
        super().__init__()
        self._since = 0.0
        self._counts: Counter[tuple[str, int]] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if abs(record.created - self._since) >= _PERIOD:
            self._since = record.created
            self._counts.clear()
        self._counts[place := (record.pathname, record.lineno)] += 1
        if self._counts[place] <= _REPEATS:
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        text = "hutch: " + printable(super().format(record), keep="\n")
        if self._counts[record.pathname, record.lineno] == _REPEATS:
            text += "\nhutch: more messages of that kind are left out, for up to a minute"
        return text


@contextmanager
def bounded_log() -> Iterator[None]:
    logging.root.addHandler(handler := _BoundedHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
