"""`Sandbox.install`. The work is in `packages`, which most sandboxes never import."""

from hutch._model.errors import PolicyError
from hutch._model.languages import find_language
from hutch._sandbox.core import Core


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
    from hutch._sandbox.packages import provision, requirements

    if language is not None and find_language(language).name not in ("python", "node"):
        raise PolicyError(f"packages are for 'python' and 'node', not language={language!r}")
    if len(packages) == 1 and isinstance(packages[0], list | tuple):
        packages = tuple(packages[0])
    if wanted := requirements.parse(packages, language):
        core.may_have_more_packages = True
        async with core.use() as connection:
            await provision.add(core, connection, wanted)
