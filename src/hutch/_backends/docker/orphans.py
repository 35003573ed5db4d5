"""Removing orphaned containers, whose owners died or lost their connection to the engine."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from hutch._backends.docker import labels

if TYPE_CHECKING:
    from hutch._backends.docker.engine import Engine


async def sweep(engine: Engine) -> None:
    for container in list(engine.pending_removal.values()):
        await engine.remove(container)
    with engine.translate_errors("list containers"):
        filters = json.dumps({"label": [labels.MARK]})
        containers = await engine.api.containers.list(all=True, filters=filters)
    for container in containers:
        fields = ("Labels", "Names", "State", "Created")
        if labels.is_orphan({name: container[name] for name in fields}):
            await engine.remove(container)
