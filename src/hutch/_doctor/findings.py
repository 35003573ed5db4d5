"""What the doctor found, as plain values."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

_FORMAT_VERSION = 1


class State(StrEnum):
    HELD = "held"
    MISSING = "missing"  # and the backend declares that
    FAILED = "failed"  # missing, though the backend claims it
    ERROR = "error"  # the probe proved nothing
    BUSY = "busy"  # the machine's load would explain what was seen just as well


@dataclass(frozen=True)
class ProbeResult:
    state: State
    claimed: bool
    observed: str
    fix: str | None = None


@dataclass
class BackendFindings:
    """One backend. If it has no cells, `reason` says why."""

    name: str
    isolation: str | None = None
    available: bool = False
    reason: str | None = None
    remedy: str | None = None
    """Lines to paste into a shell, where the fix is too long for `reason`."""
    unenforced_defaults: dict[str, str] = field(default_factory=dict)
    protections: dict[str, ProbeResult] = field(default_factory=dict)


@dataclass(frozen=True)
class Findings:
    auto: str | None
    backends: list[BackendFindings]

    def count(self, state: State) -> int:
        cells = (cell for column in self.backends for cell in column.protections.values())
        return sum(cell.state == state for cell in cells)

    def to_dict(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, **asdict(self)}
