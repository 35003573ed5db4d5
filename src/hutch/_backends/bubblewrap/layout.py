"""A sandbox's files, as options for `bwrap`. Each path is an argument of its own."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from hutch._backends.bubblewrap.command import BindSources
from hutch._host_folders.resolve import HostFolders, HostMount, below
from hutch._launch.programs.view import LAYERS, within
from hutch._model.error_text import quote
from hutch._model.operations import Spec
from hutch._wire.sandbox_layout import HIDDEN_IN_PROC, read_copies

if TYPE_CHECKING:
    from hutch._wire.root_plan import View
Places = dict[str, list[str]]
"""For each path inside, the options that put something there."""


def view_places(
    view: "View", host: HostFolders, sources: BindSources, as_file: Callable[[bytes], int]
) -> Places:
    """`as_file` gives a descriptor from which `bwrap` can read that content."""
    places = {path: ["--symlink", to, path] for path, to in view["links"].items()}
    for path, content in read_copies(view).items():
        places[path] = ["--perms", "0644", "--file", str(as_file(content)), path]
    foreign = [folder.inside for folder in host.shown]
    places = {path: options for path, options in places.items() if not within(path, foreign)}
    for tree in view["trees"]:
        target, source = tree["target"], tree["source"]
        if target not in foreign:
            path = sources.add(source["path"]) if source["as_owner"] else source["path"]
            places[target] = ["--ro-bind", path, target]
    for path, to in view["last_links"].items():
        if not within(path, foreign) and not any(
            within(each, [path]) for each in (*places, *foreign)
        ):
            places[path] = ["--symlink", to, path]
    return places


def kernel_places() -> Places:
    proc = ["--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
    for path in filter(os.path.exists, (f"/proc/{name}" for name in HIDDEN_IN_PROC)):
        proc += _blank_folder(path) if os.path.isdir(path) else ["--ro-bind", "/dev/null", path]
    empty = {path: ["--dir", path] for path in ("/sys", LAYERS)}
    return {"/proc": proc, "/dev": ["--dev", "/dev"], **empty}


def host_places(
    host: HostFolders, sources: BindSources, blank_file: str
) -> tuple[Places, list[str]]:
    """The host's folders, and the options that guard paths in them once all else is in place."""
    found = {each: sources.add(each.host, writable=each.writable) for each in host.shown}
    places: Places = {}
    for folder, source in found.items():
        bind = ["--bind" if folder.writable else "--ro-bind", source, folder.inside]
        # A mount point cannot be moved, even when overmounted by a second copy of its folder.
        pins = [
            option
            for path, owner, rest in _located(host.pinned[::-1], host)
            if owner == folder
            for option in ("--ro-bind", source + rest, path)
        ]
        places[folder.inside] = [*bind, *pins, *bind] if pins else bind
    guards: list[str] = []
    for path, folder, rest in _located(host.protected, host):
        guards += ["--ro-bind", found[folder] + rest, path]
    for path, folder, rest in _located(host.hidden, host):
        is_folder = os.path.isdir(folder.host + rest)
        guards += _blank_folder(path) if is_folder else ["--ro-bind", blank_file, path]
    return places, guards


def unsupported_links(spec: Spec, host: HostFolders) -> dict[str, str]:
    """`bwrap` follows a link that it is told to mount on, so the code could replace the link."""
    for path, folder, rest in _located(host.pinned, host):
        if os.path.islink(folder.host + rest):
            reason = f"it cannot keep the link {quote(path)} in its place; name what it leads to"
            return {"project" if spec.project else "write": reason}
    return {}


def _located(
    paths: list[str] | tuple[str, ...], host: HostFolders
) -> Iterator[tuple[str, HostMount, str]]:
    """Each path inside, with the innermost folder that it lies in and the relative path."""
    for path in paths:
        folder = max(each for each in host.shown if below(path, each.inside) is not None)
        yield path, folder, below(path, folder.inside) or ""


def _blank_folder(path: str) -> list[str]:
    return ["--tmpfs", path, "--remount-ro", path]
