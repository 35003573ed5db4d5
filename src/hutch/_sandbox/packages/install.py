"""`Sandbox.install`. The rest of this folder does the work, and most sandboxes never import it."""

import asyncio

from hutch._model.errors import PolicyError
from hutch._model.languages import find_language
from hutch._model.optional_protocols import InstallsPackages, optional
from hutch._sandbox.lifecycle.core import Core
from hutch._sandbox.options import Setup


class InstalledPackages:
    """What `packages=` and `install` have asked for in one sandbox."""

    def __init__(self, setup: Setup) -> None:
        self.names = setup.spec.packages
        self.lock = asyncio.Lock()


async def install(core: Core, *packages: str, language: str | None = None) -> None:
    """Install packages from the caller's index, for all that runs from now on.

    The installer has a sandbox of its own, and what it makes is read-only and cached.

    Args:
        packages: Names and versions, such as "pandas==2.*". Node's begin with "npm:".
        language: "node" makes "npm:" unnecessary.

    Raises:
        InstallError: The installer failed. The sandbox is as it was.
        PolicyError: A bad name, or a backend that takes no packages.
    """
    from hutch._sandbox import requirements
    from hutch._sandbox.packages import provision

    if language is not None and find_language(language).name not in ("python", "node"):
        raise PolicyError(f"packages are for 'python' and 'node', not language={language!r}")
    if len(packages) == 1 and isinstance(packages[0], list | tuple):
        packages = tuple(packages[0])
    if not (wanted := requirements.parse(packages, language)):
        return
    core.instance.reusable = False  # a pool's next user must not see them
    installed = core.state(InstalledPackages)
    async with core.use() as connection, installed.lock:
        # All of a language's packages are resolved together, so that their versions agree.
        names = requirements.merge(installed.names, wanted)
        if server := optional(connection, InstallsPackages):
            await server.install(wanted)
        else:
            await provision.provision_packages(core, connection, names, installed.names)
        installed.names = names
