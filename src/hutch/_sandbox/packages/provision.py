"""Giving a sandbox the packages that it asks for, from the cache or by way of the installer."""

import os

from hutch._model.backend import Connection
from hutch._model.errors import PolicyError, SandboxClosedError
from hutch._model.layers import Layer, Layers
from hutch._model.optional_protocols import HasLayers, optional
from hutch._runtime import event_loop
from hutch._sandbox import requirements
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.packages import npm_settings, pip_settings
from hutch._sandbox.packages.installer_access import InstallerAccess, find_network

_SETTINGS = {"python": pip_settings.read, "node": npm_settings.read}

_looked_up: set[str] = set()


async def provision_packages(
    core: Core, connection: Connection, packages: tuple[str, ...], present: tuple[str, ...] = ()
) -> None:
    """If anything fails to install, the sandbox gets nothing."""
    layers = source.layers() if (source := optional(connection, HasLayers)) else None
    if layers is None or os.name != "posix":
        raise PolicyError(
            f"the {core.instance.backend.name} backend cannot install packages here; use native, "
            "bubblewrap, landlock, docker, gvisor or microvm, from Linux or macOS"
        )
    had = requirements.by_language(present)
    async with core.lifetime.while_open():
        found = [
            await _obtain(core, layers, language, wanted)
            for language, wanted in requirements.by_language(packages).items()
            if wanted != had.get(language)
        ]
        if not connection.alive:
            raise SandboxClosedError("the sandbox ended while its packages were being installed")
        core.instance.layers = layers
        if core.setup.spec.preload:  # which would be the caller's version, whatever a layer holds
            layers.need_new_interpreter |= any(layer.language == "python" for layer in found)
        await layers.add(*found)


async def _obtain(core: Core, layers: Layers, language: str, packages: tuple[str, ...]) -> Layer:
    from hutch._sandbox.packages import store  # which Windows cannot import

    network = await find_network(core.instance.backend, core.setup.spec)

    def look_up() -> tuple[InstallerAccess, store.LayerKey, Layer | None]:
        access = InstallerAccess(_SETTINGS[language](), network)
        sources = tuple((each.role, each.place) for each in access.index.sources)
        runtime = layers.runtime(language)
        key = store.LayerKey(language, packages, runtime, sources, not access.why_no_scripts())
        return access, key, store.find(key)

    # After the first time its few files are in memory, and a thread would cost more than they do.
    spec = core.setup.spec
    is_quick = language in _looked_up and not spec.python and not spec.project
    access, key, layer = look_up() if is_quick else await event_loop.in_thread(look_up)
    _looked_up.add(language)
    if layer:
        return layer
    from hutch._sandbox.packages import installer

    return await installer.build(core, layers, access, key)
