"""Error responses from the engine's API."""

from hutch._model.errors import BackendError

NOT_FOUND = 404
CONFLICT = 409


class EngineApiError(BackendError):
    """The engine answered with an error."""


class ConflictError(EngineApiError):
    """The name is taken, or the object is in use."""


def one_line(text: str) -> str:
    """Text from an engine, a registry or an image, made safe for a message."""
    return "".join(each if each.isprintable() else "?" for each in " ".join(text.split())[:500])
