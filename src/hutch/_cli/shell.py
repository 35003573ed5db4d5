"""`hutch shell`."""

import argparse
import asyncio
import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator

from hutch._cli import one_shot, result_status, signals, streams
from hutch._cli.policy_flags import add_policy_flags, sandbox_options
from hutch._model.backend import Process
from hutch._model.errors import PolicyError
from hutch._model.limits import UNLIMITED
from hutch._model.policy import Policy, given_fields, resolve_policy
from hutch._model.result import Result, Status
from hutch._runtime import event_loop
from hutch._runtime.sync_bridge import in_caller, wait_for
from hutch._sandbox.exec.options import StreamName, parse_job
from hutch._sandbox.exec.plan import base_command
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.provision import lasting_core
from hutch._sandbox.run import run_command

if sys.platform != "win32":
    import termios
    import tty

_PROMPT = r"hutch:\w\$ "
_DEFAULT_SIZE = (24, 80)
_ENDS_THE_SHELL = (Status.TIMEOUT, Status.CPU_LIMIT, Status.OUTPUT_LIMIT, Status.SANDBOX_LOST)
_BASH_OR_SH = "command -v bash >/dev/null && exec bash; exec sh"
_KILLED = 137
_STATUS_QUERY, _STATUS_ANSWER = b"\x1b[5n", b"\x1b[0n"
_TIME_TO_ANSWER = 1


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
        if getattr(args, field) is None and field not in given_fields(policy):
            args.policy = args.policy.replace(**{field: UNLIMITED})
    if not os.isatty(0):
        return one_shot.run(_BASH_OR_SH, args, streams.Input())
    if sys.platform == "win32":
        raise PolicyError("an interactive shell needs a Unix terminal; run hutch in WSL")
    core = lasting_core(sandbox_options(args))
    try:
        with signals.handling((signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT), signals.end):
            wait_for(core.start())
            with _raw_mode(), _screen() as screen:
                result = _run_session(core, screen, limit_output=args.on_output_limit == "kill")
    except signals.Signalled as signalled:
        return signalled.status
    finally:
        wait_for(core.close())
    # A limit that an earlier command hit is not why the shell exited.
    if result.status not in _ENDS_THE_SHELL and result.exit_code != _KILLED:
        return result.exit_code
    if note := result_status.explain(result, core.policy, cut=False):
        streams.say(note)
    return result_status.exit_status(result)


def _run_session(core: Core, screen: streams.Output, *, limit_output: bool) -> Result:
    processes: list[Process] = []

    def resize() -> None:
        for process in processes:
            process.resize(*_window_size())

    # A session's output is shown, not kept, so there is nothing for `max_output` to protect.
    policy = core.policy
    if not limit_output:
        policy = policy.replace(max_output="1k", on_output_limit="truncate")
    with signals.handling((signal.SIGWINCH,), lambda *_: event_loop.call_soon(resize)):
        return wait_for(_run_shell(core, policy, screen, processes.append))


async def _run_shell(
    core: Core, policy: Policy, screen: streams.Output, on_start: Callable[[Process], None]
) -> Result:
    async def show(stream: StreamName, text: str, data: bytes) -> None:
        await in_caller(screen.write, data)

    def attach(process: Process, _: object) -> None:
        on_start(process)
        process.resize(*_window_size())
        tasks.callback(asyncio.create_task(_forward_input(process)).cancel)

    async with core.use() as connection, contextlib.AsyncExitStack() as tasks:
        bash = connection.shell.endswith("bash")
        argv = (connection.shell, *(["--norc"] if bash else []), "-i")
        env = {"TERM": os.environ.get("TERM", "dumb"), "PS1": _PROMPT if bash else "hutch$ "}
        command = base_command(policy, connection.workdir)._replace(
            argv=argv, env={**env, **policy.env}, stdin=True, terminal=_window_size()
        )
        job = parse_job(argv, policy, {})._replace(listener=show, on_start=attach)
        _, result = await run_command(core, connection, job, command)
    return result


async def _forward_input(process: Process) -> None:
    """No thread blocks in a read, which would steal a key from the terminal's next reader."""
    with contextlib.suppress(OSError):
        while await event_loop.readable(0, None) and (keys := os.read(0, 2**16)):
            await process.write(keys)
    process.kill()  # the terminal has gone


def _window_size() -> tuple[int, int]:
    with contextlib.suppress(termios.error):
        rows, columns = termios.tcgetwinsize(0)
        if rows and columns:
            return rows, columns
    return _DEFAULT_SIZE


@contextlib.contextmanager
def _screen() -> Iterator[streams.Output]:
    screen = streams.Output(1, interactive=os.path.sameopenfile(0, 1))
    try:
        yield screen
    finally:
        screen.close()
        if screen.filter and screen.filter.sent_query and streams.is_writable(1):
            with contextlib.suppress(OSError):
                _discard_query_replies()


def _discard_query_replies() -> None:
    """Some may still be in flight. A terminal replies in order, so send one last query."""
    streams.write(1, _STATUS_QUERY)
    received = b""
    while _STATUS_ANSWER not in received and select.select([0], [], [], _TIME_TO_ANSWER)[0]:
        if not (piece := os.read(0, 2**16)):
            return
        received = received[-len(_STATUS_ANSWER) :] + piece


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)  # keeps what was typed ahead
        yield
    finally:
        # Flushed: what was typed or reported for the code is not for the caller's shell.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSAFLUSH, modes)
