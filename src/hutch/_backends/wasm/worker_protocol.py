"""The requests that the host sends to a worker and to its template."""

import struct
from typing import NamedTuple

LENGTH = struct.Struct("!I")
TEMPLATE_REQUEST = struct.Struct("!Q24p")
"""To the template: a worker's number, and its language."""
KILLED = 137

RUNNERS = {
    "python": "hutch._backends.wasm.cpython",
    "node": "hutch._backends.wasm.javascript",
    "wasm": "hutch._backends.wasm.wasi",
    "extism": "hutch._backends.wasm.extism_plugin",
}
DOUBLE_BUFFERED = ("python", "node")
"""The languages that get two workers, so that one makes its next instance while the other runs."""
MODULES = ("wasm", "extism")
"""The languages whose programs are compiled modules, which are known by their digests."""


class WorkerRequest(NamedTuple):
    language: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    script: str | None
    """Where to write the program. A module is not written."""
    temporary: bool
    size: int
    """The program's size in bytes."""
    digest: str
    streams: list[str]
    """The names of the descriptors that come with it."""
    top: str
    workdir: str
    memory: int | None
    timeout: float | None
    max_wait: float
    """How much waiting for the host's functions does not count toward `timeout`."""
    cpu_time: float | None
    disk: int | None
    disk_before: int
    grew_over_limit: bool
    """The sandbox was over `disk`, and has grown even so. Nothing more may run in it."""
    cache_size: int
