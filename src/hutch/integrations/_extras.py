"""Naming the extra that a failed import calls for."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str, requirement: str) -> Iterator[None]:
    """Around a framework's imports. One of another version fails as one that is missing does."""
    try:
        yield
    except ImportError as error:
        cause = f"the {extra} extra is missing or of another version"
        advice = f"run `pip install '{requirement}'`"
        raise ImportError(f"{cause}; {advice} ({error})", name=error.name) from None
