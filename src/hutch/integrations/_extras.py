"""Naming the extra that a failed import calls for."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str, package: str) -> Iterator[None]:
    """Around a framework's imports. One that is too old fails as one that is missing does."""
    try:
        yield
    except ImportError as error:
        advice = f"the {extra} extra is missing or too old; run `pip install -U {package}`"
        raise ImportError(f"{advice} ({error})", name=error.name) from None
