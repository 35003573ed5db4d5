"""The interface between sandboxes and backends. Every method runs on hutch's own event loop."""

import builtins
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Collection, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from hutch._model.operations import Command, Entry, Exit, Item, Output, Reading, Root, Spec

if TYPE_CHECKING:  # the command line needs this module before its slow imports
    import socket

Serve = Callable[["socket.socket"], Coroutine[Any, Any, object]]


class Process(Protocol):
    """A running command. The backend enforces its `timeout` and `cpu_time`, read or not."""

    async def read(self) -> Output | Exit:
        """The next output, and finally the exit. The command blocks while its output is unread."""

    async def write(self, data: bytes, stream: Literal["stdin", "side"] = "stdin") -> None:
        """Waits while the command does not read. Drops the data once it has ended."""

    def close_stdin(self) -> None: ...

    def signal(self, number: int) -> None:
        """Signal its process group."""

    def kill(self) -> None:
        """End it and all that it started, detached or not. An `Exit` follows in bounded time."""

    def resize(self, rows: int, columns: int) -> None: ...

    def mark(self) -> None:
        """Remember which processes exist. On a terminal, also drop unread input.

        The terminal then reads whole lines, echoes nothing and leaves output as it is.
        """

    def kill_unmarked(self) -> None:
        """End what it has started since `mark`."""

    async def measure(self, *, brief: bool = False) -> Reading:
        """With `brief`, `memory`, `processes` and the disk's figures may be left at zero."""


class Listener(Protocol):
    """A port on the sandbox's loopback whose connections reach the host."""

    @property
    def port(self) -> int: ...

    def close(self) -> None:
        """Free the port, and cancel the tasks that serve its connections."""


class Connection(Protocol):
    """An open sandbox.

    File operations raise the built-in `OSError`s, and `PathError` for a path that leaves its root.
    Once the sandbox has gone, everything raises `BackendError`, or `SandboxClosedError` if `close`
    or the code itself ended it.
    """

    @property
    def workdir(self) -> str: ...

    @property
    def tmpdir(self) -> str:
        """The code's folder for temporary files. It is /tmp only where a backend can mount."""

    @property
    def shell(self) -> str:
        """The program that runs command strings: bash where there is one."""

    @property
    def alive(self) -> bool: ...

    async def start(self, command: Command) -> Process: ...

    def read(self, root: Root, path: str, limit: int | None) -> AsyncGenerator[bytes]:
        """A plain file's content. Raises `FileTooLargeError` past `limit`."""

    def pack(
        self, root: Root, path: str, *, exact: bool = False, leave_out: Collection[str] = ()
    ) -> AsyncGenerator[Item]:
        """An entry with an empty path for `path` itself, then all below, each with its content.

        A sparse file's content may have an `int` for each hole, which is its length. It then
        begins with one, if need be 0.

        `leave_out` has paths from `path` on. With `exact`, it also reads what the code has made
        unreadable, and may give a hard link as an entry with a `twin` and no content.
        """

    async def unpack(self, root: Root, items: AsyncIterable[Item]) -> None:
        """Write entries, making their parents. A file appears whole or not at all.

        An `int` among a file's content is a hole of that length, which should take no disk space.
        A folder gets its `mode` and `mtime`, if it has them, after all the entries.
        """

    async def stat(self, root: Root, path: str, *, follow: bool) -> Entry: ...

    async def list(
        self, root: Root, path: str, depth: int | None, *, settle: bool = False
    ) -> builtins.list[Entry]:
        """With `settle`, returns only once a change to any entry would alter its `version`."""

    async def move(self, root: Root, path: str, to: str) -> None: ...

    async def remove(self, root: Root, path: str, *, recursive: bool) -> None: ...

    async def measure(self, *, quick: bool = False) -> Reading:
        """With `quick`, a figure that is slow to find may be a little old."""

    def set_variables(self, variables: Mapping[str, str]) -> None:
        """Every later command gets these, unless its own `env` says otherwise."""

    async def listen(self, serve: Serve) -> Listener:
        """Run `serve` for each connection that the code makes, a bounded number at a time.

        The socket does not block, and is for `serve` to close. Raises `PolicyError` where the
        sandbox has no loopback of its own.
        """

    def connect(self, port: int) -> AbstractAsyncContextManager["socket.socket"]:
        """A connection to the sandbox's loopback. It queues while many are open.

        The socket does not block, and is the caller's to close. What was sent is still delivered
        after the block. Raises `ConnectionRefusedError`, or `PolicyError` as `listen` does.
        """

    async def reset(self) -> None:
        """End every process and stream, and remove every file that is not the host's."""

    async def close(self) -> None:
        """Returns once no process is left. May be called again."""


@runtime_checkable
class Backend(Protocol):
    """A way to contain code. Register a class under the `hutch.backends` entry point to name it."""

    @property
    def name(self) -> str: ...

    @property
    def isolation(self) -> str: ...

    async def check(self, spec: Spec) -> Mapping[str, str]:
        """Return what it cannot enforce here, each with the reason and the fix.

        The keys are policy fields, "filesystem", and the fields of `Spec`. Raises
        `BackendUnavailableError`, with the reason and the fix, if it cannot run here at all.
        """

    async def open(self, spec: Spec) -> Connection: ...
