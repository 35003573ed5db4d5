"""Provisioning a sandbox, between its opening and its first command."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from hutch._model.backend import Connection
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.optional_protocols import Leasing, RunsNamedPython, optional
from hutch._runtime import resource_errors
from hutch._sandbox.files.upload import seed_items

if TYPE_CHECKING:
    from hutch._sandbox.core import Core


async def provision(core: Core, connection: Connection, *, reused: bool = False) -> None:
    """A sandbox that was `reused` has been emptied, but still has its packages."""
    if (local := optional(connection, RunsNamedPython)) and local.runs_named_python:
        from hutch._sandbox.exec.python_check import check_python

        assert core.chosen
        await check_python(core.chosen.name, core.setup.spec, connection)
    if core.setup.snapshot:
        from hutch._sandbox.files.snapshots import restore

        await restore(connection, core.setup.spec, core.setup.snapshot)
    await _seed(core, connection)
    if optional(core.chosen, Leasing):  # the server does the rest, under its own rules
        if core.setup.secrets:
            raise PolicyError("secrets= cannot be sent to a server; use a backend on this machine")
        return
    if core.packages and not reused:
        from hutch._sandbox.packages.provision import provision_packages

        await provision_packages(core, connection, core.packages)
    if core.policy.network not in (False, "host"):
        from hutch._sandbox import network

        egress = await network.attach(core, connection)
        core.attached.push_async_callback(egress.close)
        connection.set_variables(egress.env)


async def _seed(core: Core, connection: Connection) -> None:
    if not core.setup.files and not core.setup.directories:
        return
    try:
        with resource_errors.reporting_full_host("seed the workspace"):
            await connection.unpack((core.workdir,), seed_items(core.setup))
    except OSError as error:
        advice = "raise disk=" if error.errno == errno.ENOSPC else "check files="
        raise PolicyError(
            f"cannot seed {quote(error.filename)}: {error.strerror}; {advice}"
        ) from error
