"""Checks of the shell that keeps its state."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hutch._model.errors import SandboxClosedError
from hutch._model.events import Event
from hutch._sandbox.sandbox import Sandbox
from hutch._sandbox.shell.session import Shell
from hutch.testing._expect import (
    OVERSHOOT,
    WAIT_TIMEOUT,
    await_sleeper,
    contains,
    ended,
    eventually,
    expect,
    raises,
    same,
    sleepers,
)
from hutch.testing._framework import Subject, check

_SET_STATE = "mkdir -p sub; cd sub; X=1; declare -A M=([k]=v); f() { echo f; }; alias a='echo a'"


def _open(subject: Subject, **options: Any) -> tuple[Sandbox, Shell]:
    """A shell with some state in it, which `_state_is_kept` looks for."""
    subject.needs_program("bash")
    box = subject.sandbox(**options)
    shell = box.shell()
    ended(shell.run(_SET_STATE), "ok", "")
    return box, shell


def _state_is_kept(shell: Shell) -> None:
    ended(shell.run('f; a; echo "$X ${M[k]} ${PWD##*/}"'), "ok", "f\na\n1 v sub\n")


def _read_until(shell: Shell, part: str) -> None:
    seen = ""
    while part not in seen:
        piece = shell.read(WAIT_TIMEOUT)
        expect(piece, f"{part!r} never came; got {seen!r}")
        seen += piece


@check
def shell_keeps_its_state_and_gives_exact_output(subject: Subject) -> None:
    _, shell = _open(subject)
    _state_is_kept(shell)
    result = shell.run("echo out; echo err >&2; printf 'a\\r\\n\\tb'; (exit 42)")
    ended(result, "error", "out\nerr\na\r\n\tb")
    same((result.exit_code, result.stderr), (42, ""))
    ended(shell.run("echo $?; test -t 0 -a -t 1 -a -t 2"), "ok", "42\n")
    ended(shell.run("false"), "error", "")
    ended(shell.run("# nothing"), "ok", "")


@check
def shell_keeps_background_jobs_and_says_nothing_of_them(subject: Subject) -> None:
    _, shell = _open(subject)
    ended(shell.run("sleep 711 & sleep 0.05 & echo hi"), "ok", "hi\n")
    ended(shell.run("sleep 0.3; echo on"), "ok", "on\n")
    same(shell.run("kill %1; wait %1").exit_code, 143)


@check
def shell_survives_set_e_and_stops_at_the_failure(subject: Subject) -> None:
    _, shell = _open(subject)
    for command in ("set -e; false", "false; echo on", "g() { false; echo on; }\ng\necho on"):
        result = shell.run(command)
        ended(result, "error", "")
        same(result.exit_code, 1)
    ended(shell.run("false || echo caught"), "ok", "caught\n")
    ended(shell.run("sleep 99", timeout=0.3), "timeout", "")
    ended(shell.run("false"), "error", "")
    _state_is_kept(shell)


@check
def shell_survives_bad_syntax_and_unset_variables(subject: Subject) -> None:
    box, shell = _open(subject)
    shell.run("sleep 712 &")
    await_sleeper(box, 712)
    for options in ("set -u", "set -euo pipefail"):
        shell.run(options)
        for command, code in (("echo $nope; echo on", 1), ("echo 'open", 2), ("if then", 2)):
            result = shell.run(command)
            same((result.status, result.exit_code), ("error", code))
            _state_is_kept(shell)
        contains(shell.run("cat <<END\nunclosed").stdout, "unclosed\n")
    same(sleepers(box, 712), 1)


@check
def shell_that_ends_gives_its_code_and_is_replaced(subject: Subject) -> None:
    box, shell = _open(subject)
    endings = {"exit 3": 3, "set -e; exit 4": 4, "exec sh -c 'exit 5'": 5, "kill -9 $$": 137}
    for command, code in endings.items():
        result = shell.run(f"X=1; echo last; {command}")
        same((result.exit_code, result.stdout), (code, "last\n"))
        ended(shell.run('echo "${X-fresh} $PWD"'), "ok", f"fresh {box.workdir}\n")


@check
def git_log_in_the_shell_does_not_wait_in_a_pager(subject: Subject) -> None:
    subject.needs_program("git")
    _, shell = _open(subject)
    commit = 'git -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m "$(seq 200)"'
    ended(shell.run(f"git init -q && {commit} && git config core.pager 'sleep 99'"), "ok")
    ended(shell.run("git log --format=%B"), "ok", "".join(f"{n}\n" for n in range(1, 201)) + "\n")


@check
def long_here_document_arrives_unchanged(subject: Subject) -> None:
    box, shell = _open(subject)
    lines = [f"\t{n} !! !$ $HOME `x` \\n '\" é漢🙂 \x03\x04\x1b\r" for n in range(499)]
    text = "\n".join([*lines, "x" * 20_000, ""])
    ended(shell.run(f"cat > doc <<'END'\n{text}END\ncat doc"), "ok", text)
    same(box.files.read_bytes("sub/doc"), text.encode())


@check
def shell_survives_what_the_code_redefines(subject: Subject) -> None:
    _, shell = _open(subject)
    for change in (
        "PS1='$(sleep 99)' PS2=y PS0=z PROMPT_COMMAND='sleep 99' TMOUT=1",
        "IFS=1e; set -aCfH; exec 3>&- 4>&- 9>&- </dev/null",
        "trap '' INT; trap : ERR EXIT",
        "stty sane; PATH=/nowhere",
        "eval() { :; }; printf() { :; }; set() { :; }; unset() { :; }; builtin() { :; }",
        "alias builtin=false command=false",
    ):
        shell.run(change, timeout=WAIT_TIMEOUT)
        _state_is_kept(shell)


@check
def shell_timeout_ends_only_that_command(subject: Subject) -> None:
    box, shell = _open(subject)
    shell.run("sleep 713 &")
    await_sleeper(box, 713)
    for command in (
        "setsid sleep 714 & (sleep 714 &); sleep 714",
        "while :; do :; done",
        "trap '' INT TERM; sleep 714; while :; do :; done",
        "read -r line",
    ):
        result = shell.run(
            f"echo before; {command}\necho after", timeout=(1 + subject.startup_time) / 2
        )
        ended(result, "timeout", "before\n")
        _state_is_kept(shell)
    eventually(lambda: sleepers(box, 714) == 0, "the command's processes live on")
    same(sleepers(box, 713), 1)


@check
def shell_command_is_cancelled_by_an_event(subject: Subject) -> None:
    _, shell = _open(subject)
    cancel = threading.Event()
    result = shell.run("echo go; sleep 99", cancel=cancel, on_stdout=lambda _: cancel.set())
    ended(result, "cancelled", "go\n")
    ended(shell.run("X=2", cancel=cancel), "cancelled", "")
    _state_is_kept(shell)


@check
async def cancelling_the_task_stops_the_shell_command(subject: Subject) -> None:
    subject.needs_program("bash")
    async with subject.async_sandbox() as box, await box.shell() as shell:
        running = asyncio.Event()
        task = asyncio.create_task(
            shell.run("X=1; echo $X; sleep 99; X=2", on_stdout=lambda _: running.set())
        )
        await asyncio.wait_for(running.wait(), WAIT_TIMEOUT)
        task.cancel()
        with raises(asyncio.CancelledError):
            await task
        ended(await shell.run("echo $X; jobs -r"), "ok", "1\n")


@check
def shell_answers_a_prompt(subject: Subject) -> None:
    _, shell = _open(subject)
    ask = "read -rp 'name? ' name; echo \"hello $name\""
    shell.start(ask)
    _read_until(shell, "name? ")
    same(shell.poll(), None)
    shell.write("Ada\n")
    ended(shell.wait(WAIT_TIMEOUT), "ok", "name? hello Ada\n")
    ended(shell.run(ask, on_stdout=lambda _: shell.write("Bo\n")), "ok", "name? hello Bo\n")


@check
def unread_input_does_not_reach_the_next_command(subject: Subject) -> None:
    _, shell = _open(subject)
    shell.start("read -r line; sleep 0.2")
    shell.write("echo leaked\n" * 200_000 + "partial")
    ended(shell.wait(WAIT_TIMEOUT), "ok", "")
    shell.write("idle\n")
    ended(shell.run("true", stdin="unread\n"), "ok", "")
    shell.start("head -n 1")
    shell.write("fresh\n")
    ended(shell.wait(WAIT_TIMEOUT), "ok", "fresh\n")


@check
def shell_stdin_is_exact_and_ends(subject: Subject) -> None:
    _, shell = _open(subject)
    data = bytes(range(256)) * 1000 + b"x" * 10_000
    same(shell.run("cat", stdin=data).stdout_bytes, data)
    ended(shell.run("cat; read -r line || echo end", stdin=""), "ok", "end\n")
    _state_is_kept(shell)


@check
def shell_interrupt_reaches_only_the_running_program(subject: Subject) -> None:
    box, shell = _open(subject)
    shell.run("sleep 715 &")
    await_sleeper(box, 715)
    shell.start("sleep 716; X=2")
    eventually(lambda: sleepers(box, 716), "the command did not start")
    shell.interrupt()
    same(shell.wait(WAIT_TIMEOUT).exit_code, 130)
    shell.interrupt()
    _state_is_kept(shell)
    same(sleepers(box, 715), 1)


@check
def shell_can_be_resized(subject: Subject) -> None:
    subject.needs_program("stty")
    _, shell = _open(subject)
    shell.resize(50, 132)
    ended(shell.run("stty size; exit"), "ok", "50 132\n")
    ended(shell.run("stty size"), "ok", "50 132\n")


@check
def shell_commands_queue_without_using_their_timeout(subject: Subject) -> None:
    _, shell = _open(subject)
    shell.start("sleep 3; X=2")
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda n: shell.run(f"echo $X {n}", timeout=2), range(3))
        same([result.stdout for result in results], ["2 0\n", "2 1\n", "2 2\n"])


@check
def shell_output_is_bounded(subject: Subject) -> None:
    box, shell = _open(subject, max_output=1000)
    result = shell.run("seq 100000")
    expect(result.truncated and result.stdout.endswith("\n100000\n"), f"got {result!r}")
    ended(shell.run("seq 100000; sleep 99", on_output_limit="kill"), "output_limit")
    shell.run("{ until [ -e go ]; do sleep 0.05; done; seq 100000; touch done; } &")
    box.files.write("sub/go", "")
    eventually(lambda: box.files.exists("sub/done"), "the background job was held up")
    expect(0 < len(shell.read(WAIT_TIMEOUT)) <= 1000, "a background job's output is not bounded")
    _state_is_kept(shell)


@check
def shell_status_and_usage_are_per_command(subject: Subject) -> None:
    subject.needs_language("python")
    _, shell = _open(subject, memory="64m", cpu_time=20)
    hog = f"python3 -c 'import time; x = b\"x\" * {64 + OVERSHOOT} * 2**20; time.sleep(20)'"
    ended(shell.run(hog), "memory_limit")
    ended(
        shell.run("while :; do :; done", cpu_time=(spent := subject.startup_time / 2)), "cpu_limit"
    )
    result = shell.run("false", cpu_time=0.8 * spent)
    ended(result, "error")
    expect((result.usage.cpu_time or 0) < 0.8 * spent, f"it was charged {result.usage.cpu_time} s")
    _state_is_kept(shell)


@check
def idle_shell_lets_the_sandbox_expire(subject: Subject) -> None:
    events: list[Event] = []
    box, shell = _open(subject, idle_timeout=2, on_event=events.append)
    ended(shell.run("sleep 2.5"), "ok")
    eventually(lambda: box.closed, "the sandbox is still open")
    same([getattr(each, "command", None) for each in events[1:5:2]], [_SET_STATE, "sleep 2.5"])
    with raises(SandboxClosedError):
        shell.run("true")


@check
def closing_the_shell_ends_its_jobs_and_nothing_else(subject: Subject) -> None:
    box, shell = _open(subject)
    other = box.shell()
    other.run("sleep 717 &")
    await_sleeper(box, 717)
    with shell:
        shell.run("setsid sleep 718 & sleep 718 &")
        shell.start("sleep 718")
        eventually(lambda: sleepers(box, 718) == 3, "the jobs did not start")
    ended(shell.wait(WAIT_TIMEOUT), "cancelled")
    same((sleepers(box, 718), sleepers(box, 717)), (0, 1))
    with raises(SandboxClosedError):
        shell.run("true")
