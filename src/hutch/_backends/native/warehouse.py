"""The templates that this process has running, and the sandboxes that it keeps ready."""

import asyncio
import os
from collections import deque

from hutch._backends import reactor
from hutch._backends.guest.connection import GuestConnection
from hutch._backends.native.launch import NO_HOST_FOLDERS, NativeLaunch
from hutch._backends.native.plan import Shape
from hutch._backends.native.recipe import Recipe
from hutch._backends.native.template import Template

_MOST_TEMPLATES = 6
_MOST_SHAPES = 4
_RESTOCK_DELAY = 0.03  # by when a short run is over, and no longer needs the processor
_SPARES = 2  # one to hand out while the other is being replaced

_templates: dict[Recipe, asyncio.Task[Template]] = {}
_spares: dict[tuple[Template, Shape], deque[asyncio.Task[GuestConnection]]] = {}
_of_parent: list[object] = []


async def template_for(recipe: Recipe) -> Template:
    task = _templates.pop(recipe, None)
    if task is None or (task.done() and (task.exception() or not task.result().alive)):
        _retire_templates()
        task = reactor.background(Template.start(recipe))
    _templates[recipe] = task  # last is most recently used
    return task.result() if task.done() else await asyncio.shield(task)


def take(template: Template, shape: Shape) -> asyncio.Task[GuestConnection]:
    """A spare sandbox if there is one, or else a new one."""
    ready = _spares.get((template, shape))
    task = None
    while ready and task is None:
        task = ready.popleft()
        if task.done() and (task.exception() or not task.result().alive):
            task = None
    task = task or reactor.background(_launch(template, shape))
    in_demand = ready is not None and not ready
    reactor.loop().call_later(0 if in_demand else _RESTOCK_DELAY, _restock, template, shape)
    return task


def _restock(template: Template, shape: Shape) -> None:
    ready = _spares[template, shape] = _spares.pop((template, shape), deque())
    while template.alive and len(ready) < _SPARES:
        ready.append(reactor.background(_launch(template, shape)))
    for key in list(_spares)[:-_MOST_SHAPES]:
        for task in _spares.pop(key):
            discard(task)


def discard(task: asyncio.Task[GuestConnection]) -> None:
    """Close a sandbox that nobody wants, once it has started."""

    async def close() -> None:
        await (await task).close()

    reactor.background(close())


async def _launch(template: Template, shape: Shape) -> GuestConnection:
    launch = NativeLaunch(template, shape)
    await launch.start(NO_HOST_FOLDERS)
    return GuestConnection(launch)


def _retire_templates() -> None:
    """Make room by ending the least recently used that hold nothing but spares."""
    for recipe, task in list(_templates.items())[: 1 - _MOST_TEMPLATES]:
        if not task.done():
            continue
        if not task.exception():
            template = task.result()
            spares = sum(len(ready) for key, ready in _spares.items() if key[0] is template)
            if template.sandboxes > spares:
                continue
            template.close()
        del _templates[recipe]


def _start_over() -> None:
    _of_parent.append((_templates.copy(), _spares.copy()))  # freeing them would run their cleanup
    _templates.clear()
    _spares.clear()


os.register_at_fork(after_in_child=_start_over)
