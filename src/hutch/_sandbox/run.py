"""`run` and its variants: one program in a sandbox of its own."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from hutch._backends import registry
from hutch._backends.registry import BackendInfo
from hutch._model.backend import Process
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.policy import limits_of
from hutch._model.result import Result
from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import await_for, wait_for
from hutch._sandbox.core import Core
from hutch._sandbox.exec.execution import Cancel, Execution, Listener
from hutch._sandbox.exec.jobs import JOB_OPTIONS, execute_job, parse_job, script_goes_in_workspace
from hutch._sandbox.exec.programs import Program, is_remote, program_from_file, program_from_text
from hutch._sandbox.options import Content, SetupOptions, StrPath, parse_setup
from hutch._sandbox.sources import Source

_TEARDOWN_DELAY = 0.001  # so that the caller has its result before this takes the processor
_OWN = (*JOB_OPTIONS, "language", "args")


class RunOptions(SetupOptions, total=False):
    """The keywords of `run`. None means "not given"."""

    args: Iterable[StrPath] | None
    stdin: Source | None
    collect: StrPath | Iterable[StrPath] | None
    cancel: Cancel | None
    on_stdout: Callable[[str], object] | None
    on_stderr: Callable[[str], object] | None


def run(code: Content, language: str | None = None, **options: Unpack[RunOptions]) -> Result:
    """Run source code in a fresh sandbox. However the code fails, that is a result.

    Besides `policy=` and any of a policy's fields (`timeout`, in seconds, `memory`...), it takes:

    Args:
        code: Text or bytes, up to 16 MiB.
        language: "python" unless given. `hutch.languages()` lists the others.
        args: The program's arguments.
        stdin: Text, bytes, a file object or an iterable.
        files: What the workspace starts with: text or bytes as content, a `Path` to copy.
        collect: Glob patterns. The matching files that the code makes or changes are returned.
        cancel: A `threading.Event` that stops the code when it is set.
        on_stdout, on_stderr: Called with the text as it comes.
        functions: The caller's functions by name, for `from host import name` in the code.
        packages: What to install first, from the caller's index: "pandas==2.*", "npm:lodash@4".
        secrets: Variables whose `hutch.Secret` only the named hosts get to see.
        backend: A name, a backend, or a list to try in order.
        python: Another interpreter, or a virtual environment. Each run starts it anew.
        preload: Modules to import once, ahead of all runs; with `python`, before each.
        warm: False starts a new interpreter, rather than forking a started one.

    Raises:
        PolicyError: A bad argument, or a limit that cannot be enforced here. Nothing has run.
        BackendUnavailableError, BackendError: hutch itself could not do the job.
    """
    program = program_from_text(code, language or "python", options.pop("args", None))
    return wait_for(run_once(program, options))


async def arun(code: Content, language: str | None = None, **options: Unpack[RunOptions]) -> Result:
    """`run`, to be awaited. Cancelling the task stops the code."""
    program = program_from_text(code, language or "python", options.pop("args", None))
    return await await_for(run_once(program, options))


def run_file(
    path: StrPath,
    language: str | None = None,
    *,
    content: Content | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """`run` a copy of a host file, in the language of its suffix. `content` supplies its text.

    A `.wasm` file runs on the wasm backend, and may also be a URL or `npm:name/file.wasm`.
    """
    program = program_from_file(path, content, language, options.pop("args", None))
    return wait_for(run_once(program, options))


async def arun_file(
    path: StrPath,
    language: str | None = None,
    *,
    content: Content | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """`run_file`, to be awaited."""
    read = partial(program_from_file, path, content, language, options.pop("args", None))
    program = await asyncio.to_thread(read) if is_remote(path) else read()
    return await await_for(run_once(program, options))


def backends() -> list[BackendInfo]:
    """Return each backend's name and isolation, whether it can run here, and if not, why."""
    return wait_for(registry.describe_all())


async def run_once(
    what: Program | str | tuple[str, ...],
    options: Mapping[str, Any],
    listener: Listener | None = None,
    on_start: Callable[[Process, Execution], None] | None = None,
) -> Result:
    shared = {name: value for name, value in options.items() if name not in JOB_OPTIONS}
    language = what.language.name if isinstance(what, Program) else None
    core = Core(parse_setup(shared, _OWN, single_use=True, language=language), {})
    job = parse_job(what, core.policy, {name: options.get(name) for name in JOB_OPTIONS})
    if isinstance(what, Program):
        check_room(core, what)
    try:
        job = job._replace(listener=listener or job.listener, on_start=on_start)
        return await execute_job(core, job)
    finally:
        if core.shares_files:
            await core.close()
        else:
            event_loop.loop().call_later(_TEARDOWN_DELAY, core.expire, "closed")


def check_room(core: Core, program: Program) -> None:
    disk = limits_of(core.policy).disk
    if program.language.binary:  # a module is not written to the disk
        return
    if disk is not None and len(program.source) > disk:
        raise PolicyError("the code itself is larger than disk; raise disk=")
    taken = {path.split("/")[0] for path in (*core.setup.files, *core.setup.directories)}
    if program.name in taken and script_goes_in_workspace(core):
        raise PolicyError(
            f"files has {quote(program.name)}, which is where the code goes; rename it, "
            "or name the code with run_file(name, content=code)"
        )
