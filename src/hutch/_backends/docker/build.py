"""Building the images whose Dockerfiles come with hutch."""

import io
import re
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path

from hutch._backends.docker import endpoint, images
from hutch._backends.docker.clients import engine_at
from hutch._backends.docker.facts import facts_of
from hutch._backends.docker.options import check_image

_FOLDER = Path(__file__).with_name("dockerfiles")

KINDS = ("python", "node", "full")


async def build(
    kind: str, tag: str, bases: Mapping[str, str | None], show: Callable[[str], object]
) -> None:
    """`bases` replace the defaults of the Dockerfile's arguments. `show` gets the build's log."""
    dockerfile = _FOLDER / f"{kind}.Dockerfile"
    defaults = dict(re.findall(r"^ARG (\w+)=(\S+)$", dockerfile.read_text(), re.MULTILINE))
    arguments = {name: check_image(bases.get(name) or image) for name, image in defaults.items()}
    check_image(tag)
    await facts_of(where := endpoint.find(None))
    engine = await engine_at(where)
    for base in arguments.values():  # the builder would pull them without the user's login
        await images.ensure(engine, base, "missing")
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        archive.add(dockerfile, "Dockerfile")
    context.seek(0)
    with engine.translate_errors(f"build {tag}"):
        async for step in engine.api.images.build(
            fileobj=context,
            encoding="identity",
            tag=tag,
            buildargs=arguments,
            forcerm=True,
            stream=True,
            timeout=None,
        ):
            show(step.get("stream", ""))
