"""File operations, done with the code's own rights."""

from __future__ import annotations

import os
from time import monotonic

from hutch._guest.server.channel import Exchange
from hutch._os.file_operations import OPERATIONS, _EntryError
from hutch._os.paths import Root

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator

    from hutch._guest.server.channel import Channel
    from hutch._guest.server.loop import Loop
    from hutch._wire.framing import Message

    # Yields frames to send, or None to let other work run. Returns the reply.
    Steps = Generator[tuple[int, bytes] | None, None, Message | None]

_TURN = 0.005


class FileOperation(Exchange):
    """Runs one of `OPERATIONS` in short time slices, as fast as the host reads its frames."""

    def __init__(self, channel: Channel, number: int, loop: Loop, request: Message) -> None:
        super().__init__(channel, number)
        self._loop = loop
        self._path = request["path"]
        request["loans"] = channel.take_descriptors(request.get("loans", 0))
        self._steps = self._perform(request)
        self.resume()

    def _perform(self, request: Message) -> Steps:
        try:
            with Root(request["root"]) as root:
                return (yield from OPERATIONS[request["op"]](root, request))
        finally:
            for fd in request["loans"]:
                os.close(fd)

    def resume(self) -> None:
        end_of_slice = monotonic() + _TURN
        try:
            while self.window > 0:
                if frame := next(self._steps):
                    self.send(*frame)
                if monotonic() > end_of_slice:
                    self._loop.call_later(0, self.resume)
                    return
        except StopIteration as finished:
            self.reply(finished.value or {})
        except OSError as error:
            path = error.filename if isinstance(error, _EntryError) else self._path
            self.fail(OSError(error.errno, error.strerror, path))

    def abandon(self) -> None:
        self._loop.cancel(self.resume)
        self._steps.close()
