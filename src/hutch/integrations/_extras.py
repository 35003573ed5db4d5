"""Naming the extra that a failed import calls for."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Around a framework's imports. One that is too old fails as one that is missing does."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{error}; run `pip install 'hutch[{extra}]'`", name=error.name) from None
