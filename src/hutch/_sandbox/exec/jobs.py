"""A command or a program as the caller asked for it, and running it in a sandbox."""

import asyncio
import contextlib
import posixpath
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from hutch._model.backend import Connection, Process
from hutch._model.error_text import quote
from hutch._model.errors import HutchError, PolicyError
from hutch._model.operations import Command
from hutch._model.policy import Policy, limits_of
from hutch._model.result import Result
from hutch._runtime.sync_bridge import caller_loop, in_caller
from hutch._sandbox.core import Core, check_callback
from hutch._sandbox.exec import programs
from hutch._sandbox.exec.collect import Collector, Pattern, parse_patterns
from hutch._sandbox.exec.execution import Cancel, Execution, Listener, StreamName, follow
from hutch._sandbox.exec.host_timeout import HostTimeout, deadline_of
from hutch._sandbox.exec.programs import CommandLimitOptions, Program, Steps
from hutch._sandbox.options import StrPath, host_provides_workspace
from hutch._sandbox.sources import Source, check_source

JOB_OPTIONS = ("stdin", "cancel", "collect", "on_stdout", "on_stderr")


class CommandOptions(CommandLimitOptions, total=False):
    """The keywords of one command. None means "not given"."""

    cwd: StrPath | None
    stdin: Source | None
    cancel: Cancel | None
    collect: StrPath | Iterable[StrPath] | None
    on_stdout: Callable[[str], object] | None
    on_stderr: Callable[[str], object] | None


class CommandJob(NamedTuple):
    what: Program | str | tuple[str, ...]
    policy: Policy
    cwd: StrPath | None
    stdin: Source | None
    cancel: Cancel | None
    patterns: list[Pattern]
    listener: Listener | None
    on_start: Callable[[Process, Execution], None] | None = None
    """Takes charge of standard input, which is then left open."""
    loop: asyncio.AbstractEventLoop | None = None
    """The caller's own, if it awaits."""


def parse_job(
    what: Program | str | tuple[str, ...], policy: Policy, options: Mapping[str, Any]
) -> CommandJob:
    get = options.get
    own = (*JOB_OPTIONS, "cwd")
    limits = {name: value for name, value in options.items() if name not in own}
    stdin, cancel = get("stdin"), get("cancel")
    if stdin is not None:
        check_source(stdin, "stdin", in_background=True)
    if cancel is not None and not hasattr(cancel, "is_set"):
        raise PolicyError(f"cancel={quote(cancel)} must be a threading.Event")
    return CommandJob(
        what,
        programs.command_policy(policy, limits, own),
        get("cwd"),
        stdin,
        cancel,
        parse_patterns(get("collect")),
        _listener({"stdout": get("on_stdout"), "stderr": get("on_stderr")}),
        loop=caller_loop(),
    )


def _listener(callbacks: dict[str, Callable[[str], object] | None]) -> Listener | None:
    for stream, callback in callbacks.items():
        check_callback(callback, f"on_{stream}")
    loop = caller_loop()  # a spawned command goes on after its caller has stopped waiting

    async def listen(stream: StreamName, text: str, _: bytes) -> None:
        if text and (callback := callbacks[stream]):
            await in_caller(callback, text, loop=loop)

    return listen if any(callbacks.values()) else None


def script_goes_in_workspace(core: Core) -> bool:
    spec = core.setup.spec
    return spec.single_use and not spec.workspace and not host_provides_workspace(spec)


async def execute_job(core: Core, job: CommandJob) -> Result:
    async with core.use(writes=False) as connection:
        steps = await _steps(core, connection, job)
        collector = Collector(connection, job.patterns) if job.patterns else None
        if collector:
            await collector.scan_before()
        try:
            execution, result = await _run_steps(core, connection, job, steps)
        finally:
            if steps.cleanup_dir:
                with contextlib.suppress(OSError, HutchError):
                    await connection.remove(("/",), steps.cleanup_dir, recursive=True)
        if collector:
            script = steps.run.script
            own = [posixpath.relpath(script.path, core.workdir)] if script else []
            result = await collector.add_files(result, limits_of(job.policy).max_file, own)
        await execution.emit_finished(result)
    return result


async def _steps(core: Core, connection: Connection, job: CommandJob) -> Steps:
    base = programs.base_command(job.policy, connection.workdir, job.cwd)
    base = base._replace(stdin=job.stdin is not None or job.on_start is not None)
    if functions := core.setup.functions:
        from hutch._sandbox.exec.function_calls import write_host_modules

        base = base._replace(
            env=await write_host_modules(connection, functions, base.env), side=True
        )
    if isinstance(job.what, Program):
        if job.what.language.binary and core.chosen and core.chosen.isolation != "wasm":
            raise PolicyError("this sandbox cannot run a WebAssembly module; use backend='wasm'")
        in_workspace = script_goes_in_workspace(core)
        return programs.steps_for_program(
            base, job.what, connection.tmpdir, in_workspace=in_workspace
        )
    return programs.steps_for_command(base, job.what, connection.shell, connection.tmpdir)


async def _run_steps(
    core: Core, connection: Connection, job: CommandJob, steps: Steps
) -> tuple[Execution, Result]:
    if steps.compile:
        # Compiler output is relayed only on failure: warnings are not the program's output.
        quiet = job._replace(stdin=None, listener=None, on_start=None)
        execution, result = await run_step(core, connection, quiet, steps.compile)
        if not result.ok:
            if job.listener:
                await job.listener("stderr", result.stderr, result.stderr_bytes)
            return execution, result
        await execution.emit_finished(result)
    return await run_step(core, connection, job, steps.run)


async def run_step(
    core: Core, connection: Connection, job: CommandJob, command: Command
) -> tuple[Execution, Result]:
    functions = core.setup.functions if command.side else None
    if functions:  # a plain timeout would not pause during a call
        deadline = deadline_of(job.policy, functions.max_wait)
        command = command._replace(timeout=None, deadline=deadline)
    process = await connection.start(command)

    async def cpu_time() -> float:
        return (await process.measure()).cpu_time

    execution = Execution(
        core, connection, job.policy, stop=process.kill, cpu_time=cpu_time, listener=job.listener
    )
    if job.on_start:
        job.on_start(process, execution)
    label = command.argv if isinstance(job.what, Program) else job.what
    if not functions:
        return execution, await follow(process, execution, label, job.stdin, job.cancel)
    from hutch._sandbox.exec.function_calls import CallDispatcher

    calls = CallDispatcher(functions, core.function_slots, process)
    calls.allow(job.loop)
    clock = HostTimeout(process, job.policy, calls.waiting, cpu_time, execution.stop)
    try:
        return execution, await follow(
            process, execution, label, job.stdin, job.cancel, calls.receive
        )
    finally:
        clock.cancel()
        calls.cancel_all()
