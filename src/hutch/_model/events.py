"""The events that a sandbox passes to its `on_event` hook, and what `stream` yields."""

import time
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from hutch._model.result import Result, Status

Reason = Literal["closed", "ttl", "idle_timeout", "lost", "released"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened in a sandbox. `kind` names the subclass."""

    kind: ClassVar[str]
    sandbox_id: str
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class SandboxCreated(Event):
    """The sandbox has started, on `backend`."""

    kind: ClassVar[str] = "sandbox.created"
    backend: str


@dataclass(frozen=True, kw_only=True)
class CommandStarted(Event):
    """A command or a cell has begun."""

    kind: ClassVar[str] = "command.started"
    command_id: int
    command: str | tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class CommandFinished(Event):
    """A command or a cell has ended, with `result`."""

    kind: ClassVar[str] = "command.finished"
    command_id: int
    result: Result


@dataclass(frozen=True, kw_only=True)
class FileWritten(Event):
    """The caller has written a file through `files`."""

    kind: ClassVar[str] = "file.written"
    path: str
    size: int


@dataclass(frozen=True, kw_only=True)
class LimitWarning(Event):
    """Use of the policy field `limit` has passed 80%."""

    kind: ClassVar[str] = "limit.warning"
    command_id: int
    limit: str
    current: float
    maximum: float


@dataclass(frozen=True, kw_only=True)
class LimitReached(Event):
    """The policy field `limit` ended a command, or cut its output."""

    kind: ClassVar[str] = "limit.reached"
    command_id: int
    limit: str
    status: Status


@dataclass(frozen=True, kw_only=True)
class NetworkAllowed(Event):
    """The proxy let the code through to `host`. `secrets` names those put into this request."""

    kind: ClassVar[str] = "network.allowed"
    host: str
    port: int
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NetworkDenied(Event):
    """The proxy refused a connection or a request to `host`."""

    kind: ClassVar[str] = "network.denied"
    host: str
    port: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class SandboxClosed(Event):
    """The sandbox has ended, for `reason`."""

    kind: ClassVar[str] = "sandbox.closed"
    reason: Reason


@dataclass(frozen=True)
class StreamEvent:
    """A piece of a command's output (`text`, exactly `data`), or last of all its `result`."""

    kind: Literal["stdout", "stderr", "exit"]
    text: str = ""
    data: bytes = b""
    result: Result | None = None


@dataclass(frozen=True)
class SandboxUsage:
    """What a sandbox uses now (bytes, and processes with threads), and its CPU seconds so far."""

    cpu_time: float
    memory: int
    peak_memory: int | None
    disk: int
    processes: int
