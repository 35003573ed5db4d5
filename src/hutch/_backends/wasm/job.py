"""The interface between a worker and a language's runner.

A runner is a module with `prepare(job)`. That compiles and links, outside the code's limits, and
raises `PolicyError` for a program that could never start. It returns a context manager, whose
value runs the program. The manager exits only after the result has been sent.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from hutch._backends.wasm.layout import Layout
from hutch._wire.markers import HostCalls

CANNOT_START = 126
TRAPPED = 134
"""The exit code after a trap: that of `abort`, as in wasmtime's own command."""


class Exited(Exception):
    """Unwinds a guest that exits. wasmtime's own way refuses codes from 126 up."""


def exit_guest(code: int) -> None:
    raise Exited(code)


class WasmOutcome(NamedTuple):
    exit_code: int
    out_of_memory: bool = False
    """It asked for more than `memory`, and was refused."""
    peak_memory: int | None = None


Prepared = AbstractContextManager[Callable[[], WasmOutcome]]


@dataclass(frozen=True, kw_only=True)
class WasmJob:
    """One program. The descriptors block, and the worker closes them.

    Attributes:
        argv: The script's path, absolute or from `cwd`, and then its arguments.
        source: Returns the program. A module is fetched from the host only when this is called.
        digest: A module's SHA-256, in hex. Empty for source code.
        side: A socket that carries calls of the host's functions, if it offers any.
        functions: Then also their descriptions by name, `max_size` and `at_once`.
        calls: Is fed the traffic on `side`, so that `timeout` is paused during a call.
        announce: Tells the user of a slow setup step, and lifts the limits for it.
    """

    argv: list[str]
    env: Mapping[str, str]
    cwd: str
    source: Callable[[], bytes]
    digest: str
    memory: int | None
    cache_size: int
    layout: Layout
    stdin: int
    stdout: int
    stderr: int
    side: int | None
    functions: Mapping[str, Any] | None
    calls: HostCalls
    announce: Callable[[str], None]

    def print_error(self, message: str) -> None:
        with open(self.stderr, "wb", closefd=False) as stream:
            stream.write(f"{message}\n".encode(errors="replace"))
