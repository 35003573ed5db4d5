"""This process's engine clients, and tasks that its sandboxes share."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from hutch._backends.docker.endpoint import Endpoint
from hutch._model.errors import BackendUnavailableError
from hutch._runtime import event_loop
from hutch._runtime.process_state import PerProcess

if TYPE_CHECKING:
    from hutch._backends.docker.engine import Engine

_T = TypeVar("_T")

_tasks = PerProcess(dict[Hashable, asyncio.Task[Any]])


async def shared(key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]], *, keep: bool) -> _T:
    """Run `work` once for all concurrent callers. With `keep`, a successful result is cached."""
    tasks = _tasks.value

    def forget(task: asyncio.Task[_T]) -> None:
        if not keep or task.cancelled() or task.exception():
            del tasks[key]

    if key not in tasks:
        tasks[key] = event_loop.background(work())
        tasks[key].add_done_callback(forget)
    result: _T = await asyncio.shield(tasks[key])
    return result


def require_extra() -> None:
    if find_spec("aiodocker") is None:
        raise BackendUnavailableError(
            "the docker extra is missing; run `pip install 'aiodocker>=0.27,<0.28'`"
        )


async def engine_at(endpoint: Endpoint) -> "Engine":
    async def connect() -> "Engine":
        require_extra()
        module = await event_loop.in_thread(import_module, "hutch._backends.docker.engine")
        tls = None if endpoint.path else await event_loop.in_thread(endpoint.tls)
        engine: Engine = module.Engine(endpoint, tls)
        return engine

    return await shared(endpoint, connect, keep=True)
