"""The caller's LD_LIBRARY_PATH, for a Python that needs it to load."""

import os
from functools import cache

from hutch._launch.programs import footprint, installations, runtimes


def needed_by(*pythons: runtimes.Python) -> tuple[str, ...]:
    """Its folders, all or none: the packages of such a Python need the rest."""
    if not (folders := _folders()):
        return ()
    from hutch._launch.programs import library_search

    return folders if any(library_search.needs(python, folders) for python in pythons) else ()


def env(folders: tuple[str, ...]) -> dict[str, str]:
    return {"LD_LIBRARY_PATH": ":".join(folders)} if folders else {}


def own_env() -> dict[str, str]:
    """For a helper that runs on the caller's Python."""
    return env(_folders() and needed_by(runtimes.own_python()))


@cache
def files(folders: tuple[str, ...]) -> footprint.Footprint:
    """Only the shared libraries, since a folder may be someone's project."""
    if not folders:
        return footprint.Footprint()
    from hutch._launch.programs import elf

    paths = {path: os.path.realpath(path) for folder in folders for path in _libraries(folder)}
    return footprint.following(
        path for path, real in paths.items() if _is_named_for_library(real) and elf.machine(real)
    )


@cache
def _folders() -> tuple[str, ...]:
    """Never the working directory."""
    entries = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return tuple(filter(_libraries, dict.fromkeys(map(os.path.normpath, entries))))


def _libraries(folder: str) -> list[str]:
    paths = (f"{folder}/{name}" for name in installations.names(folder))
    return list(filter(_is_named_for_library, paths))


def _is_named_for_library(path: str) -> bool:
    return ".so." in f"{os.path.basename(path)}."
