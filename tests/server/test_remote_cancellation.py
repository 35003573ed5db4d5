import asyncio
import os
import signal

import pytest
from support_cancel import cancel_at_each_stage
from support_serve import serving

import hutch


def test_an_id_is_free_as_soon_as_its_start_is_cancelled(native):
    async def start():
        await box.start()

    async def check():
        nonlocal box
        if box.backend:
            await box.close()
        async with hutch.AsyncSandbox(**options):
            pass
        box = hutch.AsyncSandbox(**options)

    with serving() as server:
        options = {"backend": server.remote, "id": "taken", "detach": True}
        box = hutch.AsyncSandbox(**options)
        asyncio.run(cancel_at_each_stage(start, check, tries=20))


def test_a_command_cancelled_as_it_starts_has_ended_when_that_is_raised(native):
    async def cancel(server):
        async with hutch.AsyncSandbox(backend=server.remote) as box:
            server.process.send_signal(signal.SIGSTOP)
            try:
                os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
                task = asyncio.create_task(box.exec("sleep 91"))
                await asyncio.wait([task], timeout=0.2)
                task.cancel()
                assert not (await asyncio.wait([task], timeout=0.2))[0]
            finally:
                server.process.send_signal(signal.SIGCONT)
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (await box.usage()).processes == 0

    with serving() as server:
        asyncio.run(cancel(server))
