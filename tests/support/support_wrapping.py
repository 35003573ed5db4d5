"""Backends that wrap another, with nothing but what docs/backends.md says."""

import re
from importlib.metadata import entry_points
from pathlib import Path

import hutch.protocol

PAGE = (Path(__file__).parents[2] / "docs/backends.md").read_text()

_example = {}
exec(re.search(r"^class Audited:.*?(?=^native =)", PAGE, re.M | re.S)[0], _example)
Audited = _example["Audited"]


def built_in(name):
    return entry_points(group="hutch.backends")[name].load()()


class Opaque(Audited):
    """Its connections and processes pass on the required members alone."""

    async def open(self, spec):
        return _Forwarder(await super().open(spec), hutch.protocol.Connection)


class _Forwarder:
    def __init__(self, wrapped, protocol):
        self.__wrapped__, self._protocol = wrapped, protocol

    def __getattr__(self, name):
        if name not in vars(self._protocol):
            raise AttributeError(name)
        return self._start if name == "start" else getattr(self.__wrapped__, name)

    async def _start(self, command):
        return _Forwarder(await self.__wrapped__.start(command), hutch.protocol.Process)
