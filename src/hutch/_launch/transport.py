"""Control messages to and from a process that may be stopped, without blocking the loop."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hutch._launch.startup_errors import check_version, preload_error, protocol_error
from hutch._model.errors import BackendError
from hutch._runtime import event_loop
from hutch._runtime.process_state import Descriptor
from hutch._wire import control, control_frames, framing

if TYPE_CHECKING:
    from hutch._wire.control_messages import ControlMessage, Failure, GuestStart

_PIPE_SIZE = 65536


def _timeout_error(timeout: float | None) -> BackendError:
    return BackendError(f"hutch's helper process gave no answer in {timeout:g} s; try again")


async def send(
    sock: socket.SocketType,
    message: "ControlMessage",
    descriptors: Sequence[int] = (),
    timeout: float | None = None,
) -> None:
    """`sock` must be non-blocking, here and below."""
    rest, rights = memoryview(control_frames.frame(message)), control.rights(descriptors)
    while rest:
        try:
            rest, rights = rest[sock.sendmsg([rest], rights, control.NO_SIGPIPE) :], []
        except BlockingIOError:
            if not await event_loop.writable(sock.fileno(), timeout):
                raise _timeout_error(timeout) from None


async def receive(
    sock: socket.SocketType, timeout: float | None = None
) -> tuple["ControlMessage", list[int]]:
    receiver = control.Receiver(sock, framing.MAX_REPLY)
    while await event_loop.readable(sock.fileno(), timeout):
        try:
            return receiver.receive()
        except BlockingIOError:
            continue
        except framing.ProtocolError as error:
            raise protocol_error(error) from None
    raise _timeout_error(timeout)


def read_available(pipe: Descriptor) -> str:
    """What a process has written so far, to explain why it failed."""
    os.set_blocking(pipe.fileno(), False)
    try:
        return os.read(pipe.fileno(), _PIPE_SIZE).decode(errors="replace")
    except BlockingIOError:
        return ""


async def start_guest(
    sock: socket.SocketType, start: "GuestStart", python: str
) -> "Failure | None":
    """For a guest that is a new interpreter. Raises `EOFError` if it ends without an answer."""
    with contextlib.suppress(ConnectionError):
        await send(sock, control_frames.HELLO)
        await send(sock, start)  # at once, to save a round trip
    check_version((await receive(sock))[0])
    reply, _ = await receive(sock)
    if reply["type"] == "preload_failure":
        raise preload_error(reply, python)
    if reply["type"] == "failure":
        return reply
    if reply["type"] != "ready":
        raise protocol_error(control.unexpected(reply))
    return None
