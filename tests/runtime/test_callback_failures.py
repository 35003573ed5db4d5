"""However a callback or its caller gives up, the command winds up."""

import asyncio

import pytest

import hutch
from hutch.testing._expect import WAIT_TIMEOUT, eventually

pytestmark = pytest.mark.usefixtures("native")


class Abort(BaseException):
    pass


def test_a_callback_that_raises_stop_iteration_does_not_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        hutch.run("print(1)", on_stdout=lambda _: next(iter(())))


def test_a_command_that_is_cancelled_twice_leaves_its_sandbox_idle():
    async def main():
        running, closed = asyncio.Event(), asyncio.Event()

        def hear(event):
            if type(event).__name__ == "SandboxClosed":
                closed.set()

        async with hutch.AsyncSandbox(on_event=hear, idle_timeout=2) as box:
            command = box.exec("echo; sleep 60", on_stdout=lambda _: running.set())
            task = asyncio.create_task(command)
            await running.wait()
            while task.cancel():  # as anyio's cancel scopes do
                await asyncio.sleep(0)
            await asyncio.wait_for(closed.wait(), 20)

    asyncio.run(main())


def test_a_base_exception_in_an_async_callback_ends_the_command():
    def abort(pid):
        raise Abort(int(pid))

    async def main():
        async with hutch.AsyncSandbox() as box:
            with pytest.raises(Abort) as caught:
                await box.exec("echo $$; exec sleep 60", on_stdout=abort)
            assert not (await box.exec(f"kill -0 {caught.value.args[0]}")).ok

    asyncio.run(main())


NOT_ERRORS = pytest.mark.parametrize(
    "kind", [SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError, Abort]
)


def raising(kind):
    def callback(*_):
        raise kind(3)

    return callback


def lines_then(kind):
    yield "first\n"
    raise kind(3)


@NOT_ERRORS
def test_whatever_a_background_callback_raises_ends_the_command_and_is_raised_by_wait(kind):
    with hutch.Sandbox() as box:
        process = box.spawn("echo; exec sleep 600", on_stdout=raising(kind))
        with pytest.raises(kind, match="3"):
            process.wait(WAIT_TIMEOUT)
        assert box.usage().processes == 0

        shell = box.shell()
        shell.start("echo; sleep 600", on_stdout=raising(kind))
        with pytest.raises(kind, match="3"):
            shell.wait(WAIT_TIMEOUT)
        assert shell.run("echo next").stdout.strip() == "next"


@pytest.mark.parametrize("kind", [SystemExit, asyncio.CancelledError, Abort])
def test_a_background_callback_ends_neither_the_callers_loop_nor_hutchs(kind):
    async def main():
        async with hutch.AsyncSandbox() as box:
            process = await box.spawn("echo; exec sleep 600", on_stdout=raising(kind))
            with pytest.raises(kind):
                await process.wait(WAIT_TIMEOUT)
            assert (await box.usage()).processes == 0

    asyncio.run(main())


@pytest.mark.parametrize("where", ["callback", "function"])
def test_ctrl_c_in_what_runs_on_the_callers_loop_leaves_hutch_working(where):
    async def interrupted(*_):
        raise KeyboardInterrupt

    async def main():
        if where == "function":
            await hutch.arun("import host; host.f()", functions={"f": interrupted})
        async with hutch.AsyncSandbox() as box:
            await (await box.spawn("echo; exec sleep 600", on_stdout=interrupted)).wait()

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert hutch.run("print(1)").stdout == "1\n"


@NOT_ERRORS
def test_whatever_stdin_raises_ends_the_command(kind):
    class Broken:
        read = raising(kind)

    for stdin in (lines_then(kind), Broken()):
        with pytest.raises(kind, match="3"):
            hutch.run("import sys; sys.stdin.read()", stdin=stdin)


def test_an_exit_in_what_runs_on_hutchs_own_loop_leaves_that_running():
    class Exits:
        __iter__ = raising(SystemExit)

    with hutch.Sandbox() as box:
        with pytest.raises(SystemExit):
            box.exec("true", collect=Exits())
        assert box.exec("true").ok


@pytest.mark.parametrize("kind", [SystemExit, Abort])
def test_a_batch_raises_the_exit_of_a_callback(kind):
    async def drain():
        return [each async for each in hutch.arun_many(["print(1)"], on_stdout=raising(kind))]

    with pytest.raises(kind):
        list(hutch.run_many(["print(1)"], on_stdout=raising(kind)))
    with pytest.raises(kind):
        asyncio.run(drain())
    judged = hutch.Job("print(1)", cases=[hutch.Case(stdin="", expected="1")])
    with pytest.raises(kind):
        list(hutch.run_many([judged], compare=raising(kind)))


def test_an_exit_in_a_hook_that_has_no_caller_is_logged(caplog):
    def hook(event):
        if isinstance(event, hutch.CommandFinished):
            raise SystemExit

    with hutch.Sandbox(on_event=hook) as box:
        assert box.spawn("true").wait().ok
        eventually(lambda: "on_event raised SystemExit" in caplog.text, "nothing was logged")


@pytest.mark.parametrize("kind", [SystemExit, GeneratorExit, Abort])
def test_whatever_an_async_host_function_raises_is_an_error_in_the_code(kind):
    async def function():
        raise kind

    result = hutch.run("import host; host.f()", functions={"f": function})
    assert result.status == "error" and kind.__name__ in result.stderr
