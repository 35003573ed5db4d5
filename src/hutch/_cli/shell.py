"""`hutch shell`."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hutch._backends import reactor
from hutch._backends.interface import Process
from hutch._cli import ending, one_shot, streams
from hutch._cli.policy_flags import add_policy_flags, sandbox_options
from hutch._model.errors import PolicyError
from hutch._model.limits import UNLIMITED
from hutch._model.policy import Policy, resolve_policy
from hutch._model.result import Result, Status
from hutch._sandbox import programs
from hutch._sandbox.core import Core
from hutch._sandbox.errands import in_caller, wait_for
from hutch._sandbox.execution import Execution, StreamName, follow

if sys.platform != "win32":
    import termios
    import tty

_PROMPT = r"hutch:\w\$ "
_DEFAULT_SIZE = (24, 80)
_ENDS_THE_SHELL = (Status.TIMEOUT, Status.CPU_LIMIT, Status.OUTPUT_LIMIT, Status.SANDBOX_LOST)
_BASH_OR_SH = "command -v bash >/dev/null && exec bash; exec sh"
_KILLED = 137


class _Ended(BaseException):
    """A signal has told hutch to end."""

    def __init__(self, number: int) -> None:
        self.number = number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The session has no time limit unless a flag or a policy file sets one. "
        "When standard input is not a terminal, the shell runs it as a script."
    )
    add_policy_flags(parser)
    parser.set_defaults(json=False, collect=None, packages=None)


def run(args: argparse.Namespace) -> int:
    policy = args.policy = resolve_policy(args.policy, {})  # a file is read once: it may be a pipe
    for field in ("timeout", "cpu_time"):
        if getattr(args, field) is None and field not in policy._given:
            args.policy = args.policy.replace(**{field: UNLIMITED})
    if not os.isatty(0):
        return one_shot.run(_BASH_OR_SH, args, streams.Input())
    if sys.platform == "win32":
        raise PolicyError("an interactive shell needs a Unix terminal; run hutch in WSL")
    core = Core.lasting(sandbox_options(args))
    try:
        with _handling((signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT), _end):
            wait_for(core.start())
            with _raw_mode():
                result = _attend(core, limit_output=args.on_output_limit == "kill")
    except _Ended as ended:
        return 128 + ended.number
    finally:
        wait_for(core.close())
    # A limit that some command met long ago is not why the person left.
    if result.status not in _ENDS_THE_SHELL and result.exit_code != _KILLED:
        return result.exit_code
    if note := ending.explain(result, core.policy, cut=False):
        streams.say(note)
    return ending.exit_status(result)


def _attend(core: Core, *, limit_output: bool) -> Result:
    processes: list[Process] = []

    def resize() -> None:
        for process in processes:
            process.resize(*_window_size())

    def on_start(process: Process) -> None:
        processes.append(process)
        resize()

    # A session's output is shown, not kept, so there is nothing for `max_output` to protect.
    policy = core.policy
    if not limit_output:
        policy = policy.replace(max_output="1k", on_output_limit="truncate")
    with _handling((signal.SIGWINCH,), lambda *_: reactor.call_soon(resize)):
        return wait_for(_converse(core, policy, on_start))


async def _converse(core: Core, policy: Policy, on_start: Callable[[Process], None]) -> Result:
    async def show(stream: StreamName, text: str, data: bytes) -> None:
        await in_caller(streams.write, 1, data)

    async with core.use() as connection:
        bash = connection.shell.endswith("bash")
        argv = (connection.shell, *(["--norc"] if bash else []), "-i")
        env = {"TERM": os.environ.get("TERM", "dumb"), "PS1": _PROMPT if bash else "hutch$ "}
        command = programs.base_command(policy, connection.workdir, None)._replace(
            argv=argv, env={**env, **policy.env}, stdin=True, terminal=_window_size()
        )
        process = await connection.start(command)
        on_start(process)

        async def cpu_time() -> float:
            return (await process.measure()).cpu_time

        execution = Execution(
            core, connection, policy, stop=process.kill, cpu_time=cpu_time, listener=show
        )
        typing = asyncio.create_task(_pass_keys(process))
        try:
            return await follow(process, execution, argv, None, None)
        finally:
            typing.cancel()


async def _pass_keys(process: Process) -> None:
    """No thread blocks in a read, which would take a key from whoever has the terminal next."""
    with contextlib.suppress(OSError):
        while await reactor.readable(0, None) and (keys := os.read(0, 2**16)):
            await process.write(keys)
    process.kill()  # the terminal has gone


def _window_size() -> tuple[int, int]:
    with contextlib.suppress(termios.error):
        rows, columns = termios.tcgetwinsize(0)
        if rows and columns:
            return rows, columns
    return _DEFAULT_SIZE


def _end(number: int, _: object) -> None:
    raise _Ended(number)


@contextlib.contextmanager
def _handling(
    numbers: tuple[signal.Signals, ...], handler: Callable[[int, Any], object]
) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)  # keeps what was typed ahead
        yield
    finally:
        # Flushed: the code can make a terminal type replies, which the caller's shell would run.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSAFLUSH, modes)
