"""On whose behalf a sandbox is opened. Two tenants never share a slot."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_tenant: ContextVar[object] = ContextVar("tenant")
_default: object = "the caller"


def current() -> object:
    """None for work that shares a slot with nothing."""
    return _tenant.get(_default)


def serve_others() -> None:
    """From now on, work that names no tenant is not taken to be the caller's own."""
    global _default
    _default = None


@contextmanager
def acting_for(tenant: object) -> Iterator[None]:
    token = _tenant.set(tenant)
    try:
        yield
    finally:
        _tenant.reset(token)
