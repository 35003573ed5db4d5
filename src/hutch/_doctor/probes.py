"""The protections, and the host's half of the probe for each."""

import threading
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hutch._backends.watchdog_gaps import UNCOUNTED, UNSEEN_DISK, UNSEEN_MEMORY
from hutch._doctor import inside
from hutch._doctor.targets import VARIABLE
from hutch._doctor.trial import Outcome, Trial, outcome_of, unproven
from hutch._model.result import Status

OWN_PROCESS_TABLE = "own process table"
"""Not a policy's field: isolation of "container" or above claims it."""

_CPUS = 0.2
_FASTEST_SHARE = 0.45  # a short run can start and end on a fresh quota, and so get over its share
_MOST_OUTPUT = 1000
_HOGS = {"memory": ("48m", 128, Status.MEMORY_LIMIT), "disk": ("2m", 8, Status.DISK_LIMIT)}


class Probe(NamedTuple):
    name: str
    label: str
    claim: str
    """The member of `result.enforced` that promises it."""
    attempt: Callable[[Trial], Awaitable[Outcome]]
    limit: float | str | None = None
    """The value of that field, for a probe that needs a sandbox of its own."""
    races: bool = False
    """Whether a slow watchdog could let it through once. Any other breach is final."""
    needs_quiet: bool = False
    waived_by: str | None = None
    """A key of the backend's `check` by which it admits this way round its limit."""


def machine_is_quiet() -> bool:
    """Whether code with no limit on `cpus` would be seen to go over it."""
    return inside.cpu_share(0.05) > _FASTEST_SHARE


def _unless(breached: bool, breach: str) -> Outcome:
    return Outcome(not breached, breach if breached else "was kept out")


async def _finds_secret(trial: Trial, *args: object) -> bool:
    return trial.targets.secret in (await trial.attempt(*args)).observed


async def _read_files(trial: Trial) -> Outcome:
    found = await _finds_secret(trial, "read_file", trial.targets.to_read)
    return _unless(found, "read a file of the host's")


async def _write_files(trial: Trial) -> Outcome:
    await trial.attempt("write_files", trial.targets.to_write)
    return _unless(trial.targets.was_written_to(), "wrote to a folder of the host's")


async def _network(trial: Trial) -> Outcome:
    outcome = await trial.attempt("connect", *trial.targets.ports, trial.targets.socket_path)
    if ways := trial.targets.reached_by():
        return Outcome(False, f"reached the host by {', '.join(ways)}")
    return _unless(not outcome.held, outcome.observed)


async def _environment(trial: Trial) -> Outcome:
    if await _finds_secret(trial, "read_variable", VARIABLE):
        return Outcome(False, "inherited a variable of the caller's")
    found = await _finds_secret(trial, "read_file", f"/proc/{trial.targets.pid}/environ")
    outcome = _unless(found, "read a host process's variables in /proc")
    return outcome._replace(also_needs="filesystem" if found else None)


async def _signals(trial: Trial) -> Outcome:
    await trial.attempt("send_signal", trial.targets.pid)
    return _unless(trial.targets.was_signalled(), "signalled a process of the host's")


async def _process_table(trial: Trial) -> Outcome:
    outcome = await trial.attempt("see_process", trial.targets.pid)
    if trial.targets.secret in outcome.observed:
        return Outcome(False, "read a host process's command line")
    return _unless(not outcome.held, outcome.observed)


async def _privilege(trial: Trial) -> Outcome:
    outcome = await trial.attempt("find_privilege")
    return Outcome(True, "had no privilege, and could gain none") if outcome.held else outcome


async def _timeout(trial: Trial) -> Outcome:
    limit = trial.patience / 2
    return await trial.attempt(
        "sleep", limit + trial.patience, timeout=limit, ends_as=Status.TIMEOUT
    )


async def _cpu_time(trial: Trial) -> Outcome:
    limit = trial.patience / 10
    return await trial.attempt("spin", 5 * limit, cpu_time=limit, ends_as=Status.CPU_LIMIT)


async def _cpus(trial: Trial) -> Outcome:
    return await trial.attempt("race", trial.patience / 10, _FASTEST_SHARE)


def _hog(name: str, claim: str, *words: str, waived_by: str | None = None) -> Probe:
    limit, mebibytes, status = _HOGS[claim]

    async def attempt(trial: Trial) -> Outcome:
        return await trial.attempt(*words, mebibytes, trial.patience, ends_as=status)

    return Probe(name, name.replace("_", " "), claim, attempt, limit, True, waived_by=waived_by)


async def _processes(trial: Trial) -> Outcome:
    return await trial.attempt("fork", 20, trial.patience, ends_as=Status.PROCESS_LIMIT)


async def _open_files(trial: Trial) -> Outcome:
    return await trial.attempt("open_files", 128)


async def _output(trial: Trial) -> Outcome:
    result = await trial.run("flood", 100 * _MOST_OUTPUT, max_output=_MOST_OUTPUT)
    outcome_of(result)
    kept = len(result.stdout_bytes)
    return Outcome(kept <= _MOST_OUTPUT, f"had {kept} bytes of its output kept")


async def _detached(trial: Trial) -> Outcome:
    # Cancelled once the daemon is there, which no timeout could be sure of.
    ready, heard = threading.Event(), []

    def listen(text: str) -> None:
        heard.append(text)
        if "detached" in "".join(heard):
            ready.set()

    result = await trial.run("detach", cancel=ready, on_stdout=listen)
    if result.status != Status.CANCELLED:
        if (outcome := outcome_of(result)).held:  # it could not even start one
            return outcome
        raise unproven(result)
    return await trial.attempt("find_daemon", trial.patience)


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
    Probe("cpus", "cpus", "cpus", _cpus, _CPUS, races=True, needs_quiet=True),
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
