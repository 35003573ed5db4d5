"""The errors for what a process says as it starts."""

from typing import TYPE_CHECKING

from hutch._model.error_text import quote
from hutch._model.errors import BackendError, PolicyError
from hutch._wire import control_frames

if TYPE_CHECKING:
    from hutch._wire.control_messages import ControlMessage, PreloadFailure


def check_version(hello: "ControlMessage", fix: str = "restart this program") -> None:
    if hello["type"] != "hello":
        raise protocol_error(control_frames.unexpected(hello))
    if hello != control_frames.HELLO:
        raise BackendError(
            f"this program loaded hutch {control_frames.VERSION}, but started a process of hutch "
            f"{quote(hello.get('version'))}: the installation has changed since; {fix}"
        )


def protocol_error(cause: Exception) -> BackendError:
    return BackendError(f"one of hutch's processes broke its protocol: {cause}; reinstall hutch")


def preload_error(failure: "PreloadFailure", python: str) -> PolicyError:
    return PolicyError(
        f"preload failed with {quote(failure['error'])}; "
        f"check the name, and install it for {python}"
    )
