"""Running one probe's script in a sandbox, and reading what it proved."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from hutch._doctor.targets import Targets
from hutch._model.error_text import quote
from hutch._model.result import Result, Status
from hutch._sandbox.sandbox import AsyncSandbox

_TIMEOUT = 90  # for probes that end by themselves, however slow the machine


class InconclusiveError(Exception):
    """The probe did not start, or ended in a way that says nothing about the protection."""


class ProbeOutcome(NamedTuple):
    held: bool
    observed: str
    """What the code did, without its subject: "ran as root"."""
    also_needs: str | None = None
    """Another field without which the backend has made no promise about this."""


@dataclass(frozen=True)
class ProbeContext:
    box: AsyncSandbox
    targets: Targets
    grace: float
    """Seconds that a limit gets to take effect."""

    async def run(self, *args: object, **options: Any) -> Result:
        options.setdefault("timeout", _TIMEOUT)
        return await self.box.run(_script(), args=list(map(str, args)), **options)

    async def attempt(
        self, *args: object, ends_as: Status | None = None, **more: Any
    ) -> ProbeOutcome:
        return outcome_of(await self.run(*args, **more), ends_as)


def outcome_of(result: Result, ends_as: Status | None = None) -> ProbeOutcome:
    """`held` requires the script's final "stopped" line, or exactly the limit's status."""
    first, *rest = result.stdout.splitlines() or [""]
    if first == "started":
        word, _, observed = (rest or [""])[-1].partition(" ")
        if result.status == ends_as:
            return ProbeOutcome(True, f"was ended with {result.status}")
        if result.ok and word in ("stopped", "through"):
            return ProbeOutcome(word == "stopped", observed)
    raise inconclusive_error(result)


def inconclusive_error(result: Result) -> InconclusiveError:
    event = "ended early" if result.stdout.startswith("started\n") else "did not start"
    last_line = result.stderr.strip().rpartition("\n")[2]
    ending = f"{result.status}, exit code {result.exit_code}"
    return InconclusiveError(
        f"the probe {event} ({ending})" + (f": {quote(last_line)}" if last_line else "")
    )


@cache
def _script() -> bytes:
    return files("hutch._doctor").joinpath("inside.py").read_bytes()
