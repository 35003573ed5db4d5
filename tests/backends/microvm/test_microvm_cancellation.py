import asyncio

from support_cancel import is_busy

import hutch
from hutch._backends.microvm.vm import MicroVMLaunch


def test_a_workspace_is_free_as_soon_as_a_boot_is_cancelled(vm, monkeypatch):
    await_guest = MicroVMLaunch._await_guest

    async def main():
        async def cancel_while_booting(launch):
            loop.call_soon_threadsafe(starting.cancel)
            return await await_guest(launch)

        loop = asyncio.get_running_loop()
        monkeypatch.setattr(MicroVMLaunch, "_await_guest", cancel_while_booting)
        starting = asyncio.create_task(hutch.AsyncSandbox(backend=vm, workspace="booting").start())
        await asyncio.wait([starting])
        assert starting.cancelled() and not is_busy("booting")

    asyncio.run(main())
