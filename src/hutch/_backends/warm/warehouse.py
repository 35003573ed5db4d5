"""The templates that this process has running, and the sandboxes that it keeps ready."""

import asyncio
import os
from collections import deque
from typing import NamedTuple

from hutch._backends import reactor
from hutch._backends.guest.connection import GuestConnection
from hutch._backends.warm import helpers
from hutch._backends.warm.launch import ForkedLaunch, Order
from hutch._backends.warm.recipe import Recipe
from hutch._backends.warm.shape import Shape
from hutch._backends.warm.template import Template
from hutch._model.errors import BackendError, BackendUnavailableError
from hutch._model.operations import Spec
from hutch._model.policy import Policy

_MOST_TEMPLATES = 6
_MOST_SHAPES = 4
_RESTOCK_DELAY = 0.03  # by when a short run is over, and no longer needs the processor
_SPARES = 2  # one to hand out while the other is being replaced


class Shelf(NamedTuple):
    """Sandboxes that can stand in for one another."""

    template: Template
    shape: Shape
    launch: type[ForkedLaunch]


_templates: dict[Recipe, asyncio.Task[Template]] = {}
_spares: dict[Shelf, deque[asyncio.Task[GuestConnection]]] = {}
_of_parent: list[object] = []
_last_taken = 0.0


async def template_for(recipe: Recipe, launch: type[ForkedLaunch], shape: Shape | None) -> Template:
    """A template whose forks can confine themselves. `shape` is what will be taken first."""
    task = _templates.pop(recipe, None)
    if task is None or (task.done() and _is_worth_retrying(task)):
        _retire_templates()
        task = reactor.background(_start_template(recipe, launch, shape))
    _templates[recipe] = task  # last is most recently used
    if task.done() and isinstance(error := task.exception(), BackendUnavailableError):
        raise BackendUnavailableError(*error.args)
    return task.result() if task.done() else await asyncio.shield(task)


async def _start_template(
    recipe: Recipe, launch: type[ForkedLaunch], shape: Shape | None
) -> Template:
    """Only a whole sandbox tries every step. Where it can serve as a spare, that costs no time."""
    template = await Template.start(recipe)
    first = launch(template, shape or Shape.of(Spec(Policy())), Order())
    try:
        await first.start()
    except (BackendError, EOFError):
        if first.refused_step:
            template.close()
            raise BackendUnavailableError(recipe.explain(first.refused_step)) from None
        return template  # a shortage or a death, which opening a sandbox retries or reports
    if shape:
        _spares[Shelf(template, shape, launch)] = deque([reactor.background(_connect(first))])
    else:
        first.socket.close()
        reactor.background(first.destroy())
    return template


def _is_worth_retrying(task: asyncio.Task[Template]) -> bool:
    """That a backend cannot run here is remembered, so that trying it first costs nothing."""
    if error := task.exception():
        return not isinstance(error, BackendUnavailableError)
    return not task.result().usable


def take(shelf: Shelf) -> asyncio.Task[GuestConnection]:
    """A spare sandbox if there is one, or else a new one."""
    global _last_taken
    ready = _spares.get(shelf)
    task = None
    while ready and task is None:
        task = ready.popleft()
        if task.done() and (task.exception() or not task.result().alive):
            task = None
    task = task or reactor.background(_launch(shelf))
    loop = reactor.loop()
    earlier, _last_taken = _last_taken, loop.time()
    if not helpers.caller_is_short_lived:
        sold_out = ready is not None and not ready and earlier > 0  # the first is no sign of demand
        in_demand = sold_out or _last_taken - earlier < _RESTOCK_DELAY
        loop.call_later(0 if in_demand else _RESTOCK_DELAY, _restock, shelf)
    return task


def _restock(shelf: Shelf) -> None:
    ready = _spares[shelf] = _spares.pop(shelf, deque())
    while shelf.template.usable and len(ready) < _SPARES:
        ready.append(reactor.background(_launch(shelf)))
        # Its failure is no news: the caller who would have had it starts another, and is told.
        ready[-1].add_done_callback(lambda spare: spare.cancelled() or spare.exception())
    for key in list(_spares)[:-_MOST_SHAPES]:
        for task in _spares.pop(key):
            discard(task)


def discard(task: asyncio.Task[GuestConnection]) -> None:
    """Close a sandbox that nobody wants, or stop its start."""

    async def close() -> None:
        task.cancel()
        await reactor.within(None, task)
        if not task.cancelled() and not task.exception():  # a start that fails leaves nothing
            await task.result().close()

    reactor.background(close())


async def _launch(shelf: Shelf) -> GuestConnection:
    launch = shelf.launch(shelf.template, shelf.shape, Order())
    await launch.start()
    return GuestConnection(launch)


async def _connect(started: ForkedLaunch) -> GuestConnection:
    return GuestConnection(started)


def _retire_templates() -> None:
    """Make room by ending the least recently used that hold nothing but spares."""
    for shelf in [each for each in _spares if not each.template.usable]:
        for spare in _spares.pop(shelf):
            discard(spare)
    for recipe, task in list(_templates.items())[: 1 - _MOST_TEMPLATES]:
        if not task.done():
            continue
        if not task.exception():
            template = task.result()
            spares = sum(len(ready) for key, ready in _spares.items() if key.template is template)
            if len(template.sandboxes) > spares:
                continue
            template.close()
        del _templates[recipe]


def _start_over() -> None:
    _of_parent.append((_templates.copy(), _spares.copy()))  # freeing them would run their cleanup
    _templates.clear()
    _spares.clear()


os.register_at_fork(after_in_child=_start_over)
