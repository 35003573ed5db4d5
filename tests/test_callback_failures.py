"""However a callback or its caller gives up, the command winds up."""

import asyncio

import pytest

import hutch

pytestmark = pytest.mark.usefixtures("native")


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
    class Abort(BaseException):
        pass

    def abort(pid):
        raise Abort(int(pid))

    async def main():
        async with hutch.AsyncSandbox() as box:
            with pytest.raises(Abort) as caught:
                await box.exec("echo $$; exec sleep 60", on_stdout=abort)
            assert not (await box.exec(f"kill -0 {caught.value.args[0]}")).ok

    asyncio.run(main())
