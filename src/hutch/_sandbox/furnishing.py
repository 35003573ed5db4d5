"""Provisioning a sandbox, between its opening and its first command."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from hutch._backends import shortages
from hutch._backends.interface import Connection
from hutch._model.errors import PolicyError
from hutch._model.spelling import quote
from hutch._sandbox.upload import seed_items

if TYPE_CHECKING:
    from hutch._sandbox.core import Core


async def furnish(core: Core, connection: Connection, *, reused: bool = False) -> None:
    """A sandbox that was `reused` has been emptied, but still has its packages."""
    if getattr(connection, "named_python", None) is not None:
        from hutch._sandbox.python_check import check_python

        assert core.chosen
        await check_python(core.chosen.name, core.setup.spec, connection)
    if core.setup.snapshot:
        from hutch._sandbox.snapshots import restore

        await restore(connection, core.setup.spec, core.setup.snapshot)
    await _seed(core, connection)
    if hasattr(core.chosen, "_open_leased"):  # the server does the rest, under its own rules
        if core.setup.secrets:
            raise PolicyError("secrets= cannot be sent to a server; use a backend on this machine")
        return
    if core.packages and not reused:
        from hutch._sandbox.packages.providing import provide

        await provide(core, connection, core.packages)
    if core.policy.network not in (False, "host"):
        from hutch._sandbox import network

        egress = await network.attach(core, connection)
        core.attached.push_async_callback(egress.close)
        connection.set_variables(egress.env)


async def _seed(core: Core, connection: Connection) -> None:
    if not core.setup.files and not core.setup.directories:
        return
    try:
        with shortages.needing_room("seed the workspace"):
            await connection.unpack((core.workdir,), seed_items(core.setup))
    except OSError as error:
        advice = "raise disk=" if error.errno == errno.ENOSPC else "check files="
        raise PolicyError(
            f"cannot seed {quote(error.filename)}: {error.strerror}; {advice}"
        ) from error
