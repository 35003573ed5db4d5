"""Removing the containers that their owners could not: they died, or lost the engine."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from hutch._backends.docker import labels

if TYPE_CHECKING:
    from hutch._backends.docker.engine import Engine


async def sweep(engine: Engine) -> None:
    for container in list(engine.unwanted.values()):
        await engine.remove(container)
    with engine.failing_to("list containers"):
        filters = json.dumps({"label": [labels.MARK]})
        containers = await engine.api.containers.list(all=True, filters=filters)
    for container in containers:
        fields = ("Labels", "Names", "State", "Created")
        if labels.is_leftover({name: container[name] for name in fields}):
            await engine.remove(container)
