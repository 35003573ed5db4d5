"""Putting the backends through the probes, side by side."""

import asyncio
import contextlib
import dataclasses

from hutch._backends import head_start, selection
from hutch._doctor.findings import Findings, State
from hutch._doctor.patient import Patient
from hutch._doctor.probes import PROBES, machine_is_quiet
from hutch._doctor.targets import secret_in_environment
from hutch._model.errors import HutchError
from hutch._model.operations import Spec
from hutch._model.policy import Policy
from hutch._sandbox.errands import await_for

_PROBES_AT_ONCE = 8
_TOO_BUSY = "the machine is so busy that code without the limit would be as slow"


def examine(names: list[str] | None, image: str | None) -> Findings:
    """Probe the named backends, or all. For a process that ends soon afterwards."""
    chosen = names or list(selection._registered())
    with secret_in_environment() as secret:  # before any helper starts that could inherit it
        for name in chosen:
            head_start.begin(name, Spec(Policy()))
        return asyncio.run(_examine(chosen, image, secret, named=bool(names)))


async def _examine(names: list[str], image: str | None, secret: str, *, named: bool) -> Findings:
    turns = asyncio.Semaphore(_PROBES_AT_ONCE)
    patients = [Patient(name, image, turns) for name in names]
    async with contextlib.AsyncExitStack() as cleanup:
        admitted = [each for each in patients if await each.admit(secret, cleanup, named=named)]
        auto = await _choice_of_auto()
        for needs_quiet in (False, True):
            probes = [probe for probe in PROBES if probe.needs_quiet == needs_quiet]
            await asyncio.gather(*(each.undergo(probes) for each in admitted))
        is_busy = bool(admitted) and not machine_is_quiet()
    for patient in admitted:
        cells = patient.column.protections
        for probe in PROBES:
            cell = cells.pop(probe.name)  # and put back, in the table's order
            if is_busy and probe.needs_quiet and cell.state == State.HELD:
                cell = dataclasses.replace(cell, state=State.BUSY, observed=_TOO_BUSY)
            cells[probe.name] = cell
    return Findings(auto, [patient.column for patient in patients])


async def _choice_of_auto() -> str | None:
    try:
        chosen = await await_for(selection.select(selection.candidates("auto"), Spec(Policy())))
    except HutchError:
        return None
    return chosen.backend.name
