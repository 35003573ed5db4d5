"""Time limits that a backend enforces where the code runs, beyond those of a plain command."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from hutch._model.result import Status


class Deadline(NamedTuple):
    """Time limits that pause during a call to the host, or that cover only one cell."""

    timeout: float | None
    cpu_time: float | None
    cpus: float | None = None
    max_wait: float = 0.0
    """How much waiting for the host's functions does not count toward `timeout`."""
    begins: str = ""
    ends: str = ""
    """What a shell or an interpreter writes to its side channel before and after one command."""


class DeadlineReport(NamedTuple):
    """The timing of one such command, as measured where it ran."""

    duration: float
    expired: Status | None
    """If set, it and its children no longer run. Its process group waits for a SIGCONT."""
    also_met: frozenset[Status]


@runtime_checkable
class EnforcesDeadlines(Protocol):
    """A process that enforces `Command.deadline`, and takes a new one for each of its commands."""

    def set_deadline(
        self, deadline: Deadline, on_report: Callable[[DeadlineReport], object]
    ) -> None:
        """`read` calls `on_report`, before it returns the command's end marker."""


@runtime_checkable
class Freezable(Protocol):
    """A connection that can stop all of its code when the sandbox expires, until it is closed."""

    def freeze_after(self, seconds: float | None) -> None:
        """Replaces any earlier request, and thaws the code if that one has frozen it."""
