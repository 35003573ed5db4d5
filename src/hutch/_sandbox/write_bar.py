"""A process that started while the disk was over its limit can never write to a file."""

from hutch._backends.interface import Process
from hutch._model.errors import HutchError


class WriteBar:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._may_write = False

    async def is_needless(self) -> bool:
        """Whether there is room again, for a new process. One that may write is asked only once."""
        if self._may_write:
            return False
        try:
            reading = await self._process.measure()
        except HutchError:
            return False
        self._may_write = not reading.barred
        return reading.barred_needlessly
