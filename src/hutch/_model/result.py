"""How a command ended, and what it produced."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from hutch._model.error_text import printable
from hutch._model.errors import HutchError


class Status(StrEnum):
    """Why a command ended. Members compare equal to their text, as in `status == "timeout"`."""

    OK = "ok"
    ERROR = "error"
    TIMEOUT = "timeout"
    CPU_LIMIT = "cpu_limit"
    MEMORY_LIMIT = "memory_limit"
    DISK_LIMIT = "disk_limit"
    PROCESS_LIMIT = "process_limit"
    OUTPUT_LIMIT = "output_limit"
    CANCELLED = "cancelled"
    SANDBOX_LOST = "sandbox_lost"


_PRECEDENCE = (
    Status.CANCELLED,
    Status.MEMORY_LIMIT,
    Status.CPU_LIMIT,
    Status.TIMEOUT,
    Status.OUTPUT_LIMIT,
    Status.PROCESS_LIMIT,
    Status.DISK_LIMIT,
    Status.SANDBOX_LOST,
)

LIMIT_NAMES = {
    Status.TIMEOUT: "timeout",
    Status.CPU_LIMIT: "cpu_time",
    Status.MEMORY_LIMIT: "memory",
    Status.DISK_LIMIT: "disk",
    Status.PROCESS_LIMIT: "processes",
    Status.OUTPUT_LIMIT: "max_output",
}
"""The policy field behind each status that a limit gives."""

_EXPLANATIONS = {
    Status.ERROR: "failed with exit code {exit_code}; see the error's .result for its output",
    Status.TIMEOUT: "timed out after {duration:.1f} s; raise timeout= (seconds) if it needs longer",
    Status.CPU_LIMIT: "used up its CPU time; raise cpu_time= if it needs more",
    Status.MEMORY_LIMIT: "ran out of memory; raise memory= if it needs more",
    Status.DISK_LIMIT: "filled its disk; raise disk= if it needs more",
    Status.PROCESS_LIMIT: "started too many processes or threads; raise processes= to allow more",
    Status.OUTPUT_LIMIT: "wrote too much; raise max_output=, or set on_output_limit='truncate'",
    Status.CANCELLED: "was cancelled; run it again if its result is still needed",
    Status.SANDBOX_LOST: "lost its sandbox; start a new one to go on",
}

_TAIL_BYTES = 2000
_TAIL_LINES = 20
_PREVIEW_BYTES = 60


def limits_met(oom_kills: int, refused_forks: int) -> frozenset[Status]:
    counts = {Status.MEMORY_LIMIT: oom_kills, Status.PROCESS_LIMIT: refused_forks}
    return frozenset(status for status, count in counts.items() if count > 0)


def decide_status(exit_code: int, evidence: Collection[Status]) -> Status:
    """Name the cause of an exit from what hutch or the kernel saw.

    The exit code tells only success from failure: the code can exit with 137 or 124 by choice.
    """
    if exit_code == 0:
        return Status.OK
    return next((status for status in _PRECEDENCE if status in evidence), Status.ERROR)


@dataclass(frozen=True)
class Usage:
    """CPU seconds and peak bytes of memory. Each is None where it cannot be measured."""

    cpu_time: float | None = None
    peak_memory: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """The outcome of one command.

    Attributes:
        status: Why the command ended.
        exit_code: The code's own, or 128 + N after signal N.
        stdout_bytes, stderr_bytes: The exact output; `stdout` and `stderr` give it as text.
        truncated: Whether a stream passed `max_output`, so that only its head and tail are kept.
        duration: Wall-clock seconds.
        usage: CPU time and peak memory.
        backend: The name of the backend that ran it.
        enforced: The policy fields that the backend really enforced, with "filesystem" when the
            host's files were out of reach.
        files: The files matching `collect` that the command made or changed.
        files_skipped: The matching files that did not fit in `max_file`.
        limits_hit: The policy fields whose limits killed, refused or cut something, whatever
            the status.
    """

    status: Status
    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    duration: float
    usage: Usage
    backend: str
    enforced: frozenset[str]
    files: dict[str, bytes] = field(default_factory=dict, hash=False)
    files_skipped: tuple[str, ...] = ()
    limits_hit: frozenset[str] = frozenset()

    @property
    def stdout(self) -> str:
        """Standard output as UTF-8 text, with bad bytes replaced."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Standard error as UTF-8 text, with bad bytes replaced."""
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        return self.status == Status.OK

    @property
    def timed_out(self) -> bool:
        return self.status == Status.TIMEOUT

    @property
    def oom_killed(self) -> bool:
        return self.status == Status.MEMORY_LIMIT

    def check(self) -> Self:
        """Return this result if it is ok; else raise `CommandError` or `CommandTimeoutError`."""
        if self.ok:
            return self
        cause = _EXPLANATIONS[self.status].format(exit_code=self.exit_code, duration=self.duration)
        message = f"the command {cause}"
        if tail := _printable_tail(self.stderr_bytes):
            message += f"\nThe end of its stderr:\n{tail}"
        raise (CommandTimeoutError if self.timed_out else CommandError)(message, self)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values. Output is text, and the files' contents are base64."""
        from base64 import b64encode

        return {
            "status": str(self.status),
            "exit_code": self.exit_code,
            "ok": self.ok,
            "timed_out": self.timed_out,
            "oom_killed": self.oom_killed,
            "limits_hit": sorted(self.limits_hit),
            "stdout": self.stdout,
            "stderr": self.stderr,
            "truncated": self.truncated,
            "duration": self.duration,
            "usage": {"cpu_time": self.usage.cpu_time, "peak_memory": self.usage.peak_memory},
            "backend": self.backend,
            "enforced": sorted(self.enforced),
            "files": {path: b64encode(content).decode() for path, content in self.files.items()},
            "files_skipped": list(self.files_skipped),
        }

    def __repr__(self) -> str:
        parts = [f"status='{self.status}'", f"exit_code={self.exit_code}"]
        if self.limits_hit - {LIMIT_NAMES.get(self.status)}:
            parts.append(f"limits_hit={sorted(self.limits_hit)}")
        if self.stdout_bytes:
            start = self.stdout_bytes[:_PREVIEW_BYTES].decode(errors="replace")
            parts.append(f"stdout={start!r}{_ellipsis(self.stdout_bytes)}")
        if self.stderr_bytes:  # its end, where a traceback names the error
            end = self.stderr_bytes[-_PREVIEW_BYTES:].decode(errors="replace")
            parts.append(f"stderr={_ellipsis(self.stderr_bytes)}{end!r}")
        if self.truncated:
            parts.append("truncated=True")
        if self.files:
            parts.append(f"files=<{len(self.files)}>")
        parts.append(f"duration={self.duration:.3f}")
        return f"{type(self).__name__}({', '.join(parts)})"


def _ellipsis(output: bytes) -> str:
    return "..." if len(output) > _PREVIEW_BYTES else ""


def _printable_tail(output: bytes) -> str:
    """Return the last lines, indented and escaped so that they cannot drive a terminal."""
    text = output[-_TAIL_BYTES:].decode(errors="replace").replace("\r\n", "\n").rstrip()
    lines = text.split("\n")[-_TAIL_LINES:] if text else []
    return "\n".join("  " + printable(line, keep="\t") for line in lines)


class CommandError(HutchError):
    """Raised by `Result.check()` when the command did not succeed."""

    __module__ = "hutch"

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[object, ...]:
        # The inherited method would call the constructor with the message alone.
        return type(self), (str(self), self.result), self.__dict__


class CommandTimeoutError(CommandError):
    """Raised by `Result.check()` when the command ran past its `timeout`."""

    __module__ = "hutch"
