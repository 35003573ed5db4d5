"""Cancelling a call at moments that are spread over the time that it takes."""

import asyncio
import contextlib
import time

import hutch


async def cancel_at_each_stage(begin, check, tries):
    for _ in range(2):  # the first also starts the backend
        began = time.monotonic()
        await begin()
        duration = time.monotonic() - began
        await check()
    for moment in range(tries):
        task = asyncio.create_task(begin())
        await asyncio.wait([task], timeout=duration * moment / tries)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        await check()


def is_busy(name, backend="native"):
    return any(each.busy for each in hutch.workspaces.list(backend=backend) if each.name == name)


def assert_cancelling_frees_the_workspace(name, backend, tries):
    async def use():
        async with hutch.AsyncSandbox(workspace=name, backend=backend):
            pass

    async def check():
        assert not is_busy(name, backend)

    asyncio.run(cancel_at_each_stage(use, check, tries))
    hutch.workspaces.remove(name, backend=backend)
