"""Which of the host's folders a sandbox is shown, and what within them is guarded."""

import glob
import os
from collections.abc import Iterator
from typing import NamedTuple

from hutch._model.errors import PolicyError
from hutch._model.operations import Spec
from hutch._model.spelling import missing_path, quote

_MOST_SHOWN = 200  # one message carries their descriptors
_RESERVED = ("/proc", "/dev", "/run/hutch")
_POINTER_SIZE = 4096


class Shown(NamedTuple):
    inside: str
    host: str
    writable: bool


class HostFolders(NamedTuple):
    """`protected` and `hidden` are paths inside: to make read-only, and to cover."""

    shown: list[Shown]
    protected: list[str]
    hidden: list[str]


def needs_host_folders(spec: Spec) -> bool:
    return bool(spec.policy.read or spec.policy.write or spec.project)


def find_host_folders(spec: Spec) -> HostFolders:
    """This reads the disk, and walks each writable folder."""
    policy = spec.policy
    shown: dict[str, Shown] = {}
    if spec.project:
        for path in _shared_git_folders(spec.project):
            shown[path] = _checked("project", path, path, False)
        shown[spec.workdir] = _checked("project", spec.workdir, spec.project, True)
    for field, paths in (("read", policy.read), ("write", policy.write)):
        for inside, host in paths.items():
            inside = os.path.normpath(os.path.join(spec.workdir, inside))
            shown[inside] = _checked(f"{field} path", inside, host, field == "write")
    if len(shown) > _MOST_SHOWN:
        raise PolicyError(f"at most {_MOST_SHOWN} host paths can be shown; name their folder")
    folders = sorted(shown.values())
    _check_nesting(folders)
    named = {each.host for each in folders if each.writable}
    protected = [
        inside
        for folder in folders
        if folder.writable
        for path in _git_paths(folder.host)
        if path not in named
        for inside in _places(path, folders, only=folder)
    ]
    hidden = {place for path in _hidden(policy.hide, folders) for place in _places(path, folders)}
    return HostFolders(folders, protected, sorted(hidden, reverse=True))


def below(path: str, folder: str) -> str | None:
    """What to add to `folder` to get `path`, if that lies at or below it."""
    folder = folder.rstrip("/")
    return path[len(folder) :] if f"{path}/".startswith(f"{folder}/") else None


def _checked(what: str, inside: str, host: str, writable: bool) -> Shown:
    if not os.path.exists(host):
        raise missing_path(what, host)
    if any(below(inside, reserved) is not None for reserved in _RESERVED) or inside == "/":
        raise PolicyError(f"{what} cannot be shown at {quote(inside)}; use {{inside: host}}")
    return Shown(inside, os.path.realpath(host), writable)


def _showing(inside: str, folders: list[Shown]) -> Shown | None:
    """The folder whose content shows at `inside`."""
    over = [folder for folder in folders if below(inside, folder.inside) is not None]
    return over[-1] if over else None


def _check_nesting(folders: list[Shown]) -> None:
    """Making a place for a mount within a host folder would leave hutch's litter there."""
    for folder in folders:
        if outer := _showing(os.path.dirname(folder.inside), folders):
            place = outer.host + (below(folder.inside, outer.inside) or "")
            if not os.path.exists(place):
                raise PolicyError(
                    f"{quote(folder.inside)} lies in a host folder; create {quote(place)} first"
                )


def _places(path: str, folders: list[Shown], only: Shown | None = None) -> Iterator[str]:
    """Where a host path shows inside."""
    for folder in [only] if only else folders:
        rest = below(path, folder.host)
        if rest is not None and _showing(folder.inside + rest, folders) == folder:
            yield folder.inside + rest


def _hidden(patterns: tuple[str, ...], folders: list[Shown]) -> Iterator[str]:
    for pattern in patterns:
        for folder in folders:
            matches = glob.glob(pattern, root_dir=folder.host, recursive=True, include_hidden=True)
            for match in (*matches, pattern):  # a name may hold a glob's special characters
                if os.path.exists(path := os.path.realpath(os.path.join(folder.host, match))):
                    yield path
                    # What is shown from within a hidden folder by another route is hidden too.
                    yield from (each.host for each in folders if below(each.host, path))


def _git_paths(folder: str) -> Iterator[str]:
    """Through a repository's hooks or settings, the caller's next `git` would run the code's."""
    for parent, folders, files in os.walk(folder):
        if ".git" in folders or ".git" in files:
            git = os.path.join(parent, ".git")
            yield from {git, os.path.realpath(git), *_pointer(git, "gitdir: ")}
        folders[:] = [name for name in folders if name not in (".git", "node_modules")]


def _shared_git_folders(project: str) -> list[str]:
    """A linked worktree keeps its history elsewhere.

    An earlier sandbox could have written the pointer, so the other side must point back.
    """
    git = os.path.join(os.path.realpath(project), ".git")
    for own in _pointer(git, "gitdir: "):
        common = os.path.dirname(os.path.dirname(own))
        points_back = _pointer(f"{own}/gitdir") == [git] and _pointer(f"{own}/commondir") == [
            common
        ]
        if points_back and below(own, os.path.dirname(git)) is None:
            return [common]
    return []


def _pointer(file: str, prefix: str = "") -> list[str]:
    """The existing path that one of git's one-line files names, if it is such a file."""
    if not os.path.isfile(file):
        return []
    with open(file, "rb") as opened:
        line = os.fsdecode(opened.readline(_POINTER_SIZE)).rstrip("\r\n")
    path = os.path.join(os.path.dirname(file), line.removeprefix(prefix))
    return [os.path.realpath(path)] if line.startswith(prefix) and os.path.exists(path) else []
