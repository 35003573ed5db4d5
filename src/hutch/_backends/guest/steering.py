"""What can be told to a running command, whether its exchange leads to a guest or a server."""

from typing import Literal

from hutch._backends.guest.channel import Exchange
from hutch._guest import wire
from hutch._model import signals


class Steered:
    _exchange: Exchange

    async def write(self, data: bytes, stream: Literal["stdin", "side"] = "stdin") -> None:
        await self._exchange.send(wire.SIDE if stream == "side" else wire.DATA, data, patient=True)

    def close_stdin(self) -> None:
        self._exchange.end()

    def signal(self, number: int) -> None:
        self._exchange.note({"do": "signal", "number": number, "name": signals.name_of(number)})

    def resize(self, rows: int, columns: int) -> None:
        self._exchange.note({"do": "resize", "size": (rows, columns)})

    def mark(self) -> None:
        self._exchange.note({"do": "mark"})

    def kill_unmarked(self) -> None:
        self._exchange.note({"do": "kill_unmarked"})
