"""The host files that a program needs, resolved so that later changes cannot widen the set."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from hutch._host_folders.resolve import trace


class Footprint(NamedTuple):
    """A backend must reach `paths` without following a link: a sandbox may since have made one."""

    paths: frozenset[str] = frozenset()
    links: frozenset[tuple[str, str]] = frozenset()
    """Each symlink's path and target. They are recreated inside, and expose no host file."""

    def __or__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.paths | other.paths, self.links | other.links)

    def __sub__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.paths - other.paths, self.links - other.links)


def following(paths: Iterable[str]) -> Footprint:
    """Follows symlinks, so it is only for paths that the host's owner created."""
    traces = [trace(path) for path in paths if os.path.exists(path)]
    links = _links(step for steps in traces for step in steps)
    return Footprint(frozenset(steps[-1] for steps in traces), links)


def in_place(paths: Iterable[str]) -> Footprint:
    """Symlinks stay symlinks, and their targets are left out."""
    paths = [path for path in paths if is_real(os.path.dirname(path))]
    return Footprint(frozenset(filter(is_real, paths)), _links(paths))


def links_to(*paths: str) -> Footprint:
    """Only the symlinks met while resolving the paths."""
    return Footprint(links=_links(step for path in paths for step in trace(path)))


def is_real(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path


def _links(paths: Iterable[str]) -> frozenset[tuple[str, str]]:
    found = set()
    for path in set(paths):
        try:
            found.add((path, os.readlink(path)))
        except OSError:
            continue  # not a symlink
    return frozenset(found)
