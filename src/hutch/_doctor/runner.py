"""Running the probes on all backends concurrently."""

import asyncio
import contextlib
import dataclasses

from hutch._backends import registry
from hutch._doctor.backend_check import BackendCheck
from hutch._doctor.findings import Findings, State
from hutch._doctor.probes import PROBES, cpu_is_idle
from hutch._doctor.targets import secret_in_environment
from hutch._model.errors import HutchError
from hutch._model.operations import Spec
from hutch._model.policy import Policy
from hutch._runtime.sync_bridge import await_for

_MAX_CONCURRENT_PROBES = 8
_TOO_BUSY = "the machine is so busy that code without the limit would be as slow"


def probe_backends(names: list[str] | None, image: str | None) -> Findings:
    """Probe the named backends, or all. For a process that ends soon afterwards."""
    chosen = names or list(registry.registered())
    with secret_in_environment() as secret:  # before any helper starts that could inherit it
        for name in chosen:
            registry.prestart(name, Spec(Policy()))
        return asyncio.run(_probe_all(chosen, image, secret, named=bool(names)))


async def _probe_all(names: list[str], image: str | None, secret: str, *, named: bool) -> Findings:
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_PROBES)
    checks = [BackendCheck(name, image, semaphore) for name in names]
    async with contextlib.AsyncExitStack() as cleanup:
        ready = [each for each in checks if await each.prepare(secret, cleanup, named=named)]
        auto = await _auto_backend()
        for needs_idle_cpu in (False, True):
            probes = [probe for probe in PROBES if probe.needs_idle_cpu == needs_idle_cpu]
            await asyncio.gather(*(each.run_probes(probes) for each in ready))
        is_busy = bool(ready) and not cpu_is_idle()
    for check in ready:
        cells = check.findings.protections
        for probe in PROBES:
            cell = cells.pop(probe.name)  # and put back, in the table's order
            if is_busy and probe.needs_idle_cpu and cell.state == State.HELD:
                cell = dataclasses.replace(cell, state=State.BUSY, observed=_TOO_BUSY)
            cells[probe.name] = cell
    return Findings(auto, [check.findings for check in checks])


async def _auto_backend() -> str | None:
    try:
        chosen = await await_for(registry.select(registry.candidates("auto"), Spec(Policy())))
    except HutchError:
        return None
    return chosen.backend.name
