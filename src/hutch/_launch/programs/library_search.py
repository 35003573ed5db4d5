"""Whether a Python needs LD_LIBRARY_PATH, by the search that the loader would make in a sandbox."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache

from hutch._launch.programs import elf, installations, runtimes, view

_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
_MOST_MODULES = 500  # a named Python's files may be hostile
_MOST_LOOKUPS = 500
_LONGEST_RPATH = 256


@lru_cache(maxsize=16)
def needs(python: runtimes.Python, folders: tuple[str, ...]) -> bool:
    """Whether its executable or standard extension modules need a library from `folders`."""
    program = os.path.realpath(python.executable)
    base = runtimes.base_python(python.executable) or python
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(base.executable)))
    shown, machine = [*view.SYSTEM, *python.files.paths], elf.machine(program)

    def find(paths: Iterable[str], within: list[str] = shown) -> str | None:
        real = map(os.path.realpath, filter(os.path.exists, paths))
        fitting = (path for path in real if machine and elf.machine(path) == machine)
        return next((path for path in fitting if view.within(path, within)), None)

    for name, user in _unresolved(program, _modules(prefix), find):
        if given := find((os.path.join(folder, name) for folder in folders), ["/"]):
            system = find(_on_system(name))
            if not system or not _can_replace(system, given, user, prefix):
                return True
    return False


def _unresolved(
    program: str, modules: list[str], find: Callable[[Iterable[str]], str | None]
) -> Iterator[tuple[str, str]]:
    """Each library that RPATH and RUNPATH do not resolve, and the file that needs it."""
    of_program = elf.links(program)
    pending = [(path, () if of_program.runpath else of_program.rpath) for path in modules]
    pending.append((program, ()))
    found: dict[tuple[str, tuple[str, ...]], str | None] = {}
    while pending:
        path, inherited = pending.pop()
        links = elf.links(path)
        rpath = inherited if links.runpath else (links.rpath + inherited)[:_LONGEST_RPATH]
        search = links.runpath or rpath
        loaded = () if path == program else of_program.needed
        for name in set(links.needed).difference(loaded):
            if (name, search) not in found:
                if len(found) == _MOST_LOOKUPS:
                    return
                own = found[name, search] = find(os.path.join(each, name) for each in search)
                pending += [(own, tuple(dict.fromkeys(rpath)))] if own else []
            if not found[name, search]:
                yield name, path


def _can_replace(system: str, given: str, user: str, prefix: str) -> bool:
    """The system's library of the same name may be another Python's, or too old for `user`."""
    if system == given:
        return True
    if os.path.dirname(given) in (f"{prefix}/lib", f"{prefix}/lib64"):
        return False
    return not (missing := _missing_symbols(system, given)) or missing.isdisjoint(_imports(user))


@cache
def _missing_symbols(system: str, given: str) -> set[str]:
    return elf.exports(given) - elf.exports(system)


_imports = lru_cache(maxsize=1)(elf.imports)


def _modules(prefix: str) -> list[str]:
    folders = [f"{library}/lib-dynload" for library in installations.standard_libraries(prefix)]
    paths = [f"{folder}/{name}" for folder in folders for name in installations.names(folder)]
    return list(map(os.path.realpath, paths[:_MOST_MODULES]))


@lru_cache(maxsize=_MOST_LOOKUPS)
def _on_system(name: str) -> list[str]:
    cached = [path for path in _loader_cache() if path.endswith(f"/{name}")]
    return [*cached, *(f"{folder}/{name}" for folder in _DEFAULT_FOLDERS)]


@cache
def _loader_cache() -> list[str]:
    """Each of its formats ends in the libraries' paths, as C strings. musl has none."""
    with suppress(OSError), open("/etc/ld.so.cache", "rb") as file:
        return [os.fsdecode(each) for each in file.read().split(b"\0") if each.startswith(b"/")]
    return []
