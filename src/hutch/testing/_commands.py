"""Checks of commands in a sandbox that lasts."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from time import sleep

from hutch._model.errors import PolicyError, SandboxClosedError
from hutch._sandbox.background import Process
from hutch.testing._expect import (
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

_TREE = "setsid sleep 91 & (env -i setsid sleep 91 &); trap '' TERM; echo ready; sleep 91"


def _await_output(process: Process, text: str) -> None:
    seen = ""
    while text not in seen:
        expect(more := process.read(timeout=WAIT_TIMEOUT), f"{text!r} never came, only {seen!r}")
        seen += more


@check
def a_list_is_run_as_it_is_and_a_string_by_the_shell(subject: Subject) -> None:
    box = subject.sandbox()
    ended(box.exec(["echo", "$HOME; *", "a  b"]), "ok", "$HOME; * a  b\n")
    ended(box.exec("echo a b | wc -w"), "ok", "2\n")
    ended(box.exec(f"# {'x' * 200_000}\necho long"), "ok", "long\n")


@check
def cwd_and_env_hold_for_one_command(subject: Subject) -> None:
    box = subject.sandbox(directories=["a/b"], env={"X": "1", "Y": "2"})
    result = box.exec("pwd; echo $X$Y", cwd="a/b", env={"Y": "3"})
    ended(result, "ok", f"{box.workdir}/a/b\n13\n")
    ended(box.exec("pwd; echo $X$Y"), "ok", f"{box.workdir}\n12\n")


@check
def the_workspace_can_be_put_elsewhere(subject: Subject) -> None:
    subject.needs_container()
    box = subject.sandbox(workdir="/srv/my app", files={"a": "text"})
    result = box.exec("pwd; cat a")
    ended(result, "ok", f"{box.workdir}\ntext")
    same(box.files.read_text(f"{box.workdir}/a"), "text")


@check
def a_command_that_cannot_start_is_a_result(subject: Subject) -> None:
    box = subject.sandbox(files={"plain": "text"})
    for program, exit_code in (("no-such-program", 127), ("./plain", 126)):
        result = box.exec([program])
        same((result.status, result.exit_code), ("error", exit_code))
        contains(result.stderr, program)
    result = box.exec(["true"], cwd="no-such-folder")
    ended(result, "error")
    contains(result.stderr, "no-such-folder")


@check
def run_imports_from_the_workspace_and_leaves_it_alone(subject: Subject) -> None:
    box = subject.sandbox(files={"main.py": "X = 1", "helper.py": "X = 2"})
    code = "import helper, main; print(main.X, helper.X)"
    ended(box.run(code, env={"PYTHONDONTWRITEBYTECODE": "1"}), "ok", "1 2\n")
    same([entry.path for entry in box.files.list()], ["helper.py", "main.py"])


@check
def collect_is_per_command(subject: Subject) -> None:
    box = subject.sandbox()
    for content in "123":
        same(box.exec(f"printf {content} > a", collect="*").files, {"a": content.encode()})
    same(box.exec("cat a", collect="*").files, {})


@check
def commands_run_at_the_same_time(subject: Subject) -> None:
    box = subject.sandbox()
    meet = "touch {0}; until [ $(ls | wc -l) = 6 ]; do sleep 0.05; done; echo {0}; exit {0}"
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(box.exec, map(meet.format, range(6))))
    same([(each.exit_code, each.stdout) for each in results], [(n, f"{n}\n") for n in range(6)])


@check
def a_background_child_does_not_hold_up_its_command(subject: Subject) -> None:
    box = subject.sandbox()
    ended(box.exec("sleep 91 & echo hi"), "ok", "hi\n")
    eventually(lambda: sleepers(box, 91) == 1, "the child did not live on")
    ended(subject.run("import os; os.system('sleep 91 & echo hi')"), "ok", "hi\n")


@check
def a_background_child_may_go_on_writing(subject: Subject) -> None:
    box = subject.sandbox()
    box.exec("(until [ -e go ]; do sleep 0.05; done; seq 100000 && touch done) &").check()
    ended(box.exec("touch go; until [ -e done ]; do sleep 0.05; done"), "ok", "")


@check
def a_timeout_ends_detached_children_and_nothing_else(subject: Subject) -> None:
    box = subject.sandbox()
    server = box.spawn(["cat"])
    box.exec("setsid sleep 92 &").check()
    await_sleeper(box, 92)
    result = box.exec(_TREE, timeout=(timeout := subject.startup_time))
    ended(result, "timeout", "ready\n")
    expect(0.9 * timeout < result.duration < WAIT_TIMEOUT, f"{timeout} s took {result.duration} s")
    same((sleepers(box, 91), sleepers(box, 92)), (0, 1))
    server.write("alive")
    _await_output(server, "alive")


@check
def a_timeout_ends_a_command_that_is_stopped_or_has_closed_its_streams(subject: Subject) -> None:
    box = subject.sandbox(timeout=0.5)
    ended(box.exec("kill -STOP $$"), "timeout")
    ended(box.exec("exec <&- >&- 2>&-; sleep 91"), "timeout")


@check
def cancel_ends_detached_children_and_nothing_else(subject: Subject) -> None:
    box = subject.sandbox()
    box.exec("setsid sleep 92 &").check()
    await_sleeper(box, 92)
    cancel = threading.Event()
    ended(box.exec(_TREE, cancel=cancel, on_stdout=lambda _: cancel.set()), "cancelled", "ready\n")
    same((sleepers(box, 91), sleepers(box, 92)), (0, 1))
    ended(box.exec("sleep 91", cancel=cancel), "cancelled")


@check
def a_callback_that_raises_ends_its_command(subject: Subject) -> None:
    box = subject.sandbox()
    for error in (LookupError, KeyboardInterrupt):

        def fail(_: str, error: type[BaseException] = error) -> None:
            raise error

        with raises(error):
            box.exec(_TREE, on_stdout=fail)
        same(sleepers(box, 91), 0)


@check
def stdin_that_breaks_is_not_taken_for_its_end(subject: Subject) -> None:
    box = subject.sandbox()
    with raises(ZeroDivisionError):
        box.exec("cat; touch finished", stdin=(str(1 / n) for n in (1, 0)))
    same(box.files.list(), [])


@check
def stream_yields_output_while_the_command_runs(subject: Subject) -> None:
    box = subject.sandbox()
    events = box.stream("echo out; until [ -e go ]; do sleep 0.05; done; echo err >&2; exit 2")
    first = next(events)
    box.files.write("go", "")
    second, last = events
    same([(e.kind, e.text) for e in (first, second)], [("stdout", "out\n"), ("stderr", "err\n")])
    same((last.kind, last.result and last.result.exit_code), ("exit", 2))


@check
def leaving_a_stream_ends_its_command(subject: Subject) -> None:
    box = subject.sandbox()
    for _ in box.stream(_TREE):
        break
    same(sleepers(box, 91), 0)


@check
def a_character_split_across_writes_streams_whole(subject: Subject) -> None:
    box = subject.sandbox()
    command = r"printf '\342\202'; sleep 0.2; printf '\254'"
    pieces: list[str] = []
    ended(box.exec(command, on_stdout=pieces.append), "ok", "€")
    same(pieces, ["€"])
    same([event.text for event in box.stream(command) if event.text], ["€"])


@check
def a_slow_reader_slows_only_its_own_command(subject: Subject) -> None:
    box = subject.sandbox(timeout=100)
    events = box.stream("head -c 32M /dev/zero; touch finished")
    size = len(next(events).text)
    ended(box.exec("head -c 32M /dev/zero | tee /dev/stderr | wc -c"), "ok", f"{2**25}\n")
    sleep(0.3)
    same(box.files.exists("finished"), False)
    same(size + sum(len(event.text) for event in events), 2**25)


@check
def a_timeout_holds_while_nobody_reads(subject: Subject) -> None:
    box = subject.sandbox()
    events = box.stream("sleep 91 & yes", timeout=subject.startup_time)
    next(events)
    sleep(subject.startup_time)
    eventually(lambda: sleepers(box, 91) == 0, "the command outlived its timeout")
    *_, last = events
    same(last.result and last.result.status, "timeout")


@check
def a_spawned_process_takes_input_and_has_no_default_timeout(subject: Subject) -> None:
    process = subject.sandbox(timeout=0.1).spawn("cat; exit 3")
    same((process.read(timeout=0.3), process.poll()), ("", None))
    process.write("é\n")
    _await_output(process, "é\n")
    with raises(TimeoutError):
        process.wait(timeout=0.05)
    with raises(PolicyError):
        process.wait(timeout=float("nan"))
    process.close_stdin()
    result = process.wait(WAIT_TIMEOUT)
    same((result.exit_code, result.stdout, process.poll()), (3, "é\n", result))
    process.write("dropped")
    process.kill()
    same((process.read(), process.wait()), ("", result))


@check
def a_spawned_process_can_be_signalled_or_killed(subject: Subject) -> None:
    box = subject.sandbox()
    # With no child: bash can spin for ever on a SIGINT that comes as it begins to wait for one.
    process = box.spawn("trap 'exit 7' INT; echo ready; while :; do :; done")
    _await_output(process, "ready")
    process.signal(signal.SIGINT)
    same(process.wait(WAIT_TIMEOUT).exit_code, 7)
    process = box.spawn(["sleep", "91"])
    process.signal(signal.SIGTERM)
    same(process.wait(WAIT_TIMEOUT).exit_code, 128 + signal.SIGTERM)
    process = box.spawn(_TREE)
    _await_output(process, "ready")
    process.kill()
    ended(process.wait(0), "cancelled")
    same(sleepers(box, 91), 0)


@check
def a_spawned_process_keeps_its_latest_output(subject: Subject) -> None:
    process = subject.sandbox(max_output=1000).spawn("seq 200000")
    ended(process.wait(WAIT_TIMEOUT), "ok")
    same(process.read(), "".join(f"{n}\n" for n in range(199_000, 200_001))[-1000:])


@check
def a_spawned_server_answers_other_commands(subject: Subject) -> None:
    subject.needs_container()
    box = subject.sandbox()
    serve = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
server.accept()[0].send(b"hi")
"""
    port = int(box.spawn(["python", "-c", serve]).read(timeout=WAIT_TIMEOUT))
    ask = f"import socket; print(socket.create_connection(('127.0.0.1', {port})).recv(2))"
    ended(box.run(ask), "ok", "b'hi'\n")


@check
def closing_ends_commands_and_refuses_more(subject: Subject) -> None:
    box = subject.sandbox()
    process = box.spawn("sleep 91")
    box.close()
    box.close()
    for use in (process.wait, box.usage, box.files.list, lambda: box.exec("true")):
        with raises(SandboxClosedError):
            use()


@check
async def async_commands_work_as_blocking_ones_do(subject: Subject) -> None:
    async with subject.async_sandbox(files={"a": "text"}) as box:
        results = await asyncio.gather(box.exec("cat a"), box.run("print(1)"))
        same([result.stdout for result in results], ["text", "1\n"])
        same([event.kind async for event in box.stream("echo hi")], ["stdout", "exit"])
        process = await box.spawn(["cat"])
        await process.write("hi")
        same((await process.read(WAIT_TIMEOUT), await process.poll()), ("hi", None))
        await process.close_stdin()
        ended(await process.wait(WAIT_TIMEOUT), "ok", "hi")
    with raises(SandboxClosedError):
        await box.exec("true")


@check
async def async_callbacks_work_on_the_callers_loop(subject: Subject) -> None:
    received = []

    async def on_output(text: str) -> None:
        received.append((text, asyncio.get_running_loop()))

    async with subject.async_sandbox() as box:
        await box.exec("printf exec", on_stdout=on_output)
        async for _ in box.stream("printf stream >&2", on_stderr=on_output):
            pass
        await (await box.spawn("printf spawn", on_stdout=on_output)).wait(WAIT_TIMEOUT)
    same(received, [(text, asyncio.get_running_loop()) for text in ("exec", "stream", "spawn")])


@check
async def cancelling_the_task_ends_the_command_and_not_the_sandbox(subject: Subject) -> None:
    subject.needs_processes()
    async with subject.async_sandbox() as box:
        ready = asyncio.Event()
        task = asyncio.create_task(box.exec(_TREE, on_stdout=lambda _: ready.set()))
        await asyncio.wait_for(ready.wait(), WAIT_TIMEOUT)
        task.cancel()
        with raises(asyncio.CancelledError):
            await task
        same((await box.usage()).processes, 0)
        for delay in range(20):  # at every stage of a command's start
            with raises(TimeoutError):
                await asyncio.wait_for(box.exec("sleep 91"), delay / 4000)
        ended(await box.exec("echo hi"), "ok", "hi\n")
        same((await box.usage()).processes, 0)
