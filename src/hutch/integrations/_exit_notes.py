"""Reporting how a command ended to a framework that has only exit codes and output."""

from hutch._model.errors import SandboxClosedError
from hutch._model.limits_hit import other_limits
from hutch._model.policy import Policy, limits_of
from hutch._model.result import Result, Status

CANNOT_RUN = 126  # as a shell reports it

_LIMITS = {
    Status.TIMEOUT: "timed out after {:.0f} s",
    Status.CPU_LIMIT: "used up its CPU time",
    Status.MEMORY_LIMIT: "ran out of memory",
    Status.DISK_LIMIT: "filled the disk",
    Status.PROCESS_LIMIT: "started too many processes or threads",
    Status.OUTPUT_LIMIT: "was stopped for printing too much",
}


def raise_if_lost(result: Result) -> None:
    """Its exit code would be mistaken for the command's own failure."""
    if result.status == Status.SANDBOX_LOST:
        raise SandboxClosedError("the sandbox was lost while a command ran; start a new one")


def limit_note(result: Result) -> str:
    """A line for each limit that the command hit, or nothing."""
    events = list(other_limits(result).values())
    if cause := _LIMITS.get(result.status):
        events.insert(0, f"the command {cause.format(result.duration)}")
    return "".join(f"hutch: {event}\n" for event in events)


def on_own_lines(*parts: str) -> str:
    """Join them, adding a line break only where one would run into the next."""
    *earlier, last = [part for part in parts if part] or [""]
    return "".join(part if part.endswith("\n") else f"{part}\n" for part in earlier) + last


def allowed_timeout(asked: float | None, policy: Policy) -> float | None:
    """A model may shorten the policy's timeout, but not lengthen it."""
    most = limits_of(policy).timeout
    return asked if asked and (most is None or asked < most) else None
