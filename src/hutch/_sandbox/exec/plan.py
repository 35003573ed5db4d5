"""Stage 2: from what the caller wants run to the commands that a backend starts."""

import os
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from hutch._model.backend import Connection
from hutch._model.errors import PolicyError
from hutch._model.operations import Allowance, Command, Script
from hutch._model.policy import Policy, limits_of
from hutch._sandbox.exec.options import CommandJob
from hutch._sandbox.exec.programs import Program, program_from_text
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.options import StrPath, inside_path, to_bytes

_COMPILER = Allowance(memory=2**30, processes=32)
_COMPILE_TIMEOUT = 60
_PLACEHOLDER = re.compile("{(script|binary|import_map)}")
_MAX_ARGUMENT = 2**17 - 1  # the kernel's limit
_ALL_ARGUMENTS = 3 * 2**19  # with the environment; the kernel takes 2 MiB


class CommandPlan(NamedTuple):
    run: Command
    compile: Command | None = None
    cleanup_dir: str | None = None
    """A folder to remove afterwards."""


async def make_plan(core: Core, connection: Connection, job: CommandJob) -> CommandPlan:
    base, what = base_command(job.policy, connection.workdir, job.cwd), job.what
    if job.stdin is not None or job.on_start is not None:
        base = base._replace(stdin=True)
    if functions := core.setup.functions:
        from hutch._sandbox.exec.function_calls import write_host_modules

        env = await write_host_modules(connection, functions, base.env)
        base = base._replace(env=env, side=True)
    if isinstance(what, Program):
        if what.language.binary and core.instance.backend.isolation != "wasm":
            raise PolicyError("this sandbox cannot run a WebAssembly module; use backend='wasm'")
        in_workspace = core.setup.script_goes_in_workspace
        return plan_program(base, what, connection.tmpdir, in_workspace=in_workspace)
    if isinstance(what, str) and len(to_bytes(what)) > _MAX_ARGUMENT:
        return plan_program(base, program_from_text(what, "bash", ()), connection.tmpdir)
    argv = (connection.shell, "-c", what) if isinstance(what, str) else what
    return CommandPlan(_check_arg_size(base._replace(argv=argv)))


def base_command(policy: Policy, workdir: str, cwd: StrPath | None = None) -> Command:
    folder = workdir if cwd is None else posixpath.join(workdir, inside_path(cwd, "cwd"))
    limits = limits_of(policy)
    return Command((), folder, policy.env, limits.timeout, limits.cpu_time)


def plan_program(
    base: Command, program: Program, tmpdir: str, *, in_workspace: bool = False
) -> CommandPlan:
    """Out of the workspace, the script can neither replace a file there nor be left behind."""
    language = program.language
    env, template = base.env, language.run
    if temporary := bool(language.compile) or not in_workspace:
        folder = f"{tmpdir}/hutch-{os.urandom(4).hex()}"
        # Under its usual name it would be imported in place of the workspace's own main.py.
        path = shown = f"{folder}/{'__main__.py' if program.name == 'main.py' else program.name}"
        template = language.run_elsewhere or template
        if variable := language.import_variable:
            env = {**env, variable: ":".join(filter(None, [base.cwd, env.get(variable)]))}
    else:
        folder, path = tmpdir, posixpath.join(base.cwd, program.name)
        shown = f"./{program.name}" if program.name.startswith("-") else program.name
    script = Script(language.name, path, program.source, temporary)

    def value_of(placeholder: re.Match[str]) -> str:
        if placeholder[1] == "import_map":
            return _import_map(path, base.cwd)
        return shown if placeholder[1] == "script" else f"{folder}/{program.name}.out"

    def fill(words: Sequence[str]) -> tuple[str, ...]:
        return tuple([_PLACEHOLDER.sub(value_of, word) for word in words])

    argv = fill(template) + program.args
    if not language.compile:
        return CommandPlan(_check_arg_size(base._replace(argv=argv, env=env, script=script)))
    run = _check_arg_size(base._replace(argv=argv, env=env))
    argv = fill(language.compile)
    compile = Command(argv, base.cwd, env, _COMPILE_TIMEOUT, script=script, allowance=_COMPILER)
    return CommandPlan(run, compile, folder)


def _import_map(script: str, cwd: str) -> str:
    import json  # here, so that `import hutch` does not pay for them
    from urllib.parse import quote_from_bytes

    own, beside, workspace = (
        f"file://{quote_from_bytes(to_bytes(path))}"
        for path in (script, f"{posixpath.dirname(script)}/", posixpath.join(cwd, ""))
    )
    text = json.dumps({"imports": {own: own, beside: workspace}})
    return f"data:application/json,{quote_from_bytes(text.encode())}"


def _check_arg_size(command: Command) -> Command:
    words = [*command.argv, *map("=".join, command.env.items())]
    sizes = [len(word.encode(errors="surrogateescape")) for word in words]
    if max(sizes) > _MAX_ARGUMENT or sum(sizes) + 9 * len(sizes) > _ALL_ARGUMENTS:
        raise PolicyError(
            "the arguments and environment are too long (128 KiB each, 1.5 MiB in all); "
            "pass the data through stdin= or a file"
        )
    return command
