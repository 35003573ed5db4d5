"""Messages to and from a helper process, which may be stopped, without blocking the loop."""

import socket
from collections.abc import Sequence
from typing import Any

from hutch._model.errors import BackendError
from hutch._runtime import event_loop
from hutch._wire import control


def _timeout_error(timeout: float) -> BackendError:
    return BackendError(f"hutch's helper process gave no answer in {timeout:g} s; try again")


async def send(
    sock: socket.SocketType, message: dict[str, Any], descriptors: Sequence[int], timeout: float
) -> None:
    """`sock` must be non-blocking."""
    rest, rights = memoryview(control.frame(message)), control.rights(descriptors)
    while rest:
        try:
            rest, rights = rest[sock.sendmsg([rest], rights, socket.MSG_NOSIGNAL) :], []
        except BlockingIOError:
            if not await event_loop.writable(sock.fileno(), timeout):
                raise _timeout_error(timeout) from None


async def receive(sock: socket.SocketType, timeout: float) -> tuple[dict[str, Any], list[int]]:
    """A helper's reply is one short write, so it is complete as soon as it can be read."""
    if not await event_loop.readable(sock.fileno(), timeout):
        raise _timeout_error(timeout)
    return control.receive(sock)
