"""The host's files that a program needs, in a form that later changes to them cannot widen."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from hutch._backends.host_folders import trace


class Footprint(NamedTuple):
    """A backend must reach `paths` without following a link: a sandbox may since have made one."""

    paths: frozenset[str] = frozenset()
    links: frozenset[tuple[str, str]] = frozenset()
    """Each one's place and target. They are made anew inside, and show nothing by themselves."""

    def __or__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.paths | other.paths, self.links | other.links)

    def __sub__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.paths - other.paths, self.links - other.links)


def following(paths: Iterable[str]) -> Footprint:
    """Wherever they lead. Only for paths that the host's owner laid out."""
    traces = [trace(path) for path in paths if os.path.exists(path)]
    links = _links(step for steps in traces for step in steps)
    return Footprint(frozenset(steps[-1] for steps in traces), links)


def in_place(paths: Iterable[str]) -> Footprint:
    """Those that are links stay links, and what they lead to is left out."""
    paths = [path for path in paths if is_real(os.path.dirname(path))]
    return Footprint(frozenset(filter(is_real, paths)), _links(paths))


def links_to(*paths: str) -> Footprint:
    """Just the links on the way."""
    return Footprint(links=_links(step for path in paths for step in trace(path)))


def is_real(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path


def _links(paths: Iterable[str]) -> frozenset[tuple[str, str]]:
    found = set()
    for path in set(paths):
        try:
            found.add((path, os.readlink(path)))
        except OSError:
            continue  # it is no link
    return frozenset(found)
