"""Compiling a solution in one sandbox, and copying the build output into others."""

import dataclasses
import posixpath
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from hutch._model.backend import Connection
from hutch._model.operations import Entry, Item
from hutch._model.policy import limits_of
from hutch._model.result import Result
from hutch._runtime import resource_errors
from hutch._sandbox.exec.options import Cancel, parse_job
from hutch._sandbox.exec.plan import CommandPlan, base_command, plan_program
from hutch._sandbox.exec.programs import Program
from hutch._sandbox.files.upload import weigh
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.run import run_command


class Build(NamedTuple):
    result: Result
    items: list[Item]
    """The compiler's folder. It is empty if there is nothing to run."""


async def build(core: Core, program: Program, cancel: Cancel | None) -> Build:
    async with core.use() as connection:
        plan = _plan(core, connection, program)
        assert plan.compile and plan.cleanup_dir
        job = parse_job(program, core.policy, {"cancel": cancel})
        _, result = await run_command(core, connection, job, plan.compile)
        if not result.ok:
            return Build(result, [])
        items, size, max_file = [], 0, limits_of(core.policy).max_file
        folder = posixpath.basename(plan.cleanup_dir)
        async with aclosing(connection.pack((connection.tmpdir,), folder)) as packed:
            async for item in packed:
                items.append(item)
                if max_file is not None and (size := size + weigh(item)) > max_file:
                    return Build(result, [])
        return Build(result, items)


async def install(
    core: Core, connection: Connection, program: Program, built: Build
) -> tuple[str, ...]:
    """Returns the command that runs it."""
    plan = _plan(core, connection, program)
    assert plan.cleanup_dir
    folder = posixpath.basename(plan.cleanup_dir)

    async def items() -> AsyncGenerator[Item]:
        for item in built.items:
            if isinstance(item, Entry):
                yield dataclasses.replace(item, path=f"{folder}/{item.path}".rstrip("/"))
            else:
                yield item

    try:
        await connection.unpack((connection.tmpdir,), items())
    except OSError as error:  # it fitted in the sandbox that built it
        raise resource_errors.cannot("copy a compiled program", error) from error
    return plan.run.argv


def _plan(core: Core, connection: Connection, program: Program) -> CommandPlan:
    return plan_program(base_command(core.policy, connection.workdir), program, connection.tmpdir)
