"""An interpreter that `python=` names. It is not trusted, so it only ever runs sandboxed."""

import os
from functools import cache
from typing import NamedTuple

from hutch import _guest


class NamedPython(NamedTuple):
    preload: tuple[str, ...]
    """No template can hold these, so each run imports them before its script."""

    def argv(self, executable: str, script_and_args: tuple[str, ...]) -> tuple[str, ...]:
        options = ("-c", _preloader(), ",".join(self.preload)) if self.preload else ()
        return (executable, *options, *script_and_args)


@cache
def _preloader() -> str:
    with open(os.path.join(_guest.__path__[0], "kernels/python_preload.py"), "rb") as file:
        return file.read().decode()
