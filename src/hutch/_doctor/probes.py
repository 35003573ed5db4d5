"""The protections, and the host's half of the probe for each."""

import threading
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hutch._doctor import inside
from hutch._doctor.probe_context import ProbeContext, ProbeOutcome, inconclusive_error, outcome_of
from hutch._doctor.targets import VARIABLE
from hutch._launch.watchdog_bypasses import UNCOUNTED, UNSEEN_DISK, UNSEEN_MEMORY
from hutch._model.result import Status

OWN_PROCESS_TABLE = "own process table"
"""Not a policy's field: isolation of "container" or above claims it."""

_CPUS = 0.2
_MAX_CPU_SHARE = 0.45  # a short run can start and end on a fresh quota, and so get over its share
_MAX_OUTPUT = 1000
_HOGS = {"memory": ("48m", 128, Status.MEMORY_LIMIT), "disk": ("2m", 8, Status.DISK_LIMIT)}


class Probe(NamedTuple):
    name: str
    label: str
    claim: str
    """The member of `result.enforced` that promises it."""
    attempt: Callable[[ProbeContext], Awaitable[ProbeOutcome]]
    limit: float | str | None = None
    """The value of that field, for a probe that needs a sandbox of its own."""
    races: bool = False
    """Whether a slow watchdog could let it through once. Any other breach is final."""
    needs_idle_cpu: bool = False
    waived_by: str | None = None
    """A key of the backend's `check` that declares this bypass of its limit."""


def cpu_is_idle() -> bool:
    """Whether code with no limit on `cpus` would be seen to go over it."""
    return inside.cpu_share(0.05) > _MAX_CPU_SHARE


def _held_unless(breached: bool, breach: str) -> ProbeOutcome:
    return ProbeOutcome(not breached, breach if breached else "was kept out")


async def _finds_secret(context: ProbeContext, *args: object) -> bool:
    return context.targets.secret in (await context.attempt(*args)).observed


async def _read_files(context: ProbeContext) -> ProbeOutcome:
    found = await _finds_secret(context, "read_file", context.targets.to_read)
    return _held_unless(found, "read a file of the host's")


async def _write_files(context: ProbeContext) -> ProbeOutcome:
    await context.attempt("write_files", context.targets.to_write)
    return _held_unless(context.targets.was_written_to(), "wrote to a folder of the host's")


async def _network(context: ProbeContext) -> ProbeOutcome:
    outcome = await context.attempt("connect", *context.targets.ports, context.targets.socket_path)
    if ways := context.targets.reached_by():
        return ProbeOutcome(False, f"reached the host by {', '.join(ways)}")
    return _held_unless(not outcome.held, outcome.observed)


async def _environment(context: ProbeContext) -> ProbeOutcome:
    if await _finds_secret(context, "read_variable", VARIABLE):
        return ProbeOutcome(False, "inherited a variable of the caller's")
    found = await _finds_secret(context, "read_file", f"/proc/{context.targets.pid}/environ")
    outcome = _held_unless(found, "read a host process's variables in /proc")
    return outcome._replace(also_needs="filesystem" if found else None)


async def _signals(context: ProbeContext) -> ProbeOutcome:
    await context.attempt("send_signal", context.targets.pid)
    return _held_unless(context.targets.was_signalled(), "signalled a process of the host's")


async def _process_table(context: ProbeContext) -> ProbeOutcome:
    outcome = await context.attempt("see_process", context.targets.pid)
    if context.targets.secret in outcome.observed:
        return ProbeOutcome(False, "read a host process's command line")
    return _held_unless(not outcome.held, outcome.observed)


async def _privilege(context: ProbeContext) -> ProbeOutcome:
    outcome = await context.attempt("find_privilege")
    return ProbeOutcome(True, "had no privilege, and could gain none") if outcome.held else outcome


async def _timeout(context: ProbeContext) -> ProbeOutcome:
    limit = context.grace / 2
    return await context.attempt(
        "sleep", limit + context.grace, timeout=limit, ends_as=Status.TIMEOUT
    )


async def _cpu_time(context: ProbeContext) -> ProbeOutcome:
    limit = context.grace / 10
    return await context.attempt("spin", 5 * limit, cpu_time=limit, ends_as=Status.CPU_LIMIT)


async def _cpus(context: ProbeContext) -> ProbeOutcome:
    return await context.attempt("race", context.grace / 10, _MAX_CPU_SHARE)


def _hog(name: str, claim: str, *words: str, waived_by: str | None = None) -> Probe:
    limit, mebibytes, status = _HOGS[claim]

    async def attempt(context: ProbeContext) -> ProbeOutcome:
        return await context.attempt(*words, mebibytes, context.grace, ends_as=status)

    return Probe(name, name.replace("_", " "), claim, attempt, limit, True, waived_by=waived_by)


async def _processes(context: ProbeContext) -> ProbeOutcome:
    return await context.attempt("fork", 20, context.grace, ends_as=Status.PROCESS_LIMIT)


async def _open_files(context: ProbeContext) -> ProbeOutcome:
    return await context.attempt("open_files", 128)


async def _output(context: ProbeContext) -> ProbeOutcome:
    result = await context.run("flood", 100 * _MAX_OUTPUT, max_output=_MAX_OUTPUT)
    outcome_of(result)
    kept = len(result.stdout_bytes)
    return ProbeOutcome(kept <= _MAX_OUTPUT, f"had {kept} bytes of its output kept")


async def _detached(context: ProbeContext) -> ProbeOutcome:
    # Cancelled once the daemon has started, which no timeout could guarantee.
    ready, chunks = threading.Event(), []

    def listen(text: str) -> None:
        chunks.append(text)
        if "detached" in "".join(chunks):
            ready.set()

    result = await context.run("detach", cancel=ready, on_stdout=listen)
    if result.status != Status.CANCELLED:
        if (outcome := outcome_of(result)).held:  # it could not even start one
            return outcome
        raise inconclusive_error(result)
    return await context.attempt("find_daemon", context.grace)


PROBES = (
    Probe("read_files", "read host files", "filesystem", _read_files),
    Probe("write_files", "write host files", "filesystem", _write_files),
    Probe("network", "network", "network", _network),
    Probe("environment", "caller's env", "env", _environment),
    Probe("signal_processes", "signal processes", "filesystem", _signals),
    Probe("see_processes", "see processes", OWN_PROCESS_TABLE, _process_table),
    Probe("privilege", "root or privilege", "security", _privilege),
    Probe("timeout", "timeout", "timeout", _timeout, races=True),
    Probe("cpu_time", "cpu_time", "cpu_time", _cpu_time, races=True),
    Probe("cpus", "cpus", "cpus", _cpus, _CPUS, races=True, needs_idle_cpu=True),
    _hog("memory", "memory", "fill_memory"),
    _hog("shared_memory", "memory", "fill_shared_memory", waived_by=UNCOUNTED),
    _hog("socket_buffers", "memory", "fill_sockets", waived_by=UNCOUNTED),
    _hog("unseen_memory", "memory", "fill_unseen", "memory", waived_by=UNSEEN_MEMORY),
    _hog("disk", "disk", "fill_disk"),
    _hog("deleted_files", "disk", "fill_deleted_files", waived_by=UNCOUNTED),
    _hog("unseen_disk", "disk", "fill_unseen", "disk", waived_by=UNSEEN_DISK),
    Probe("processes", "processes", "processes", _processes, 5, races=True),
    Probe("open_files", "open_files", "open_files", _open_files, 64),
    Probe("max_output", "max_output", "max_output", _output),
    Probe("detached_children", "detached children", "timeout", _detached, races=True),
)
